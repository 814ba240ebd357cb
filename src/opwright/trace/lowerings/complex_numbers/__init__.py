"""The operators on complex tensors, each in terms of the real ones."""
