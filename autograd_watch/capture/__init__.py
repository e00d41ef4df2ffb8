"""Sees training, and decides what is a step, a stream and a run. docs/development.md has a map."""
