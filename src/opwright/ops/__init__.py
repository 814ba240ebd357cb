"""`@op`, and its place in PyTorch: autograd, transforms, compilation and export."""
