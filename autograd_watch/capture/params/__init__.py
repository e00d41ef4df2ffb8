"""An optimizer's tensors: which they are, where their values lie, and what they are called."""
