"""New tensors, from numbers or at random."""
