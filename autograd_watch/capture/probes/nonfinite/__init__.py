"""Finds where a NaN or Inf began. None of it runs until there is one."""
