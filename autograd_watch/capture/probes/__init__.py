"""Gathers evidence that needs the live model. Whether it is a fault is for `diagnose` to say."""
