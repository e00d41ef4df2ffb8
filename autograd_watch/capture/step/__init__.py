"""The life of a step, from the first backward pass to the update."""
