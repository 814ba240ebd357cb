"""What `explain` and `profile` share: an op's passes, the names of their tensors, and their memory."""
