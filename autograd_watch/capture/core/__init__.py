"""What the rest of `capture` stands on: the patches, and the data of a step."""
