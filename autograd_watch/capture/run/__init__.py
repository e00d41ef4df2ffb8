"""Gives each step its run, stream and number, and writes it."""
