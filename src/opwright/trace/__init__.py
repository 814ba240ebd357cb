"""From a Python function to index IR: the symbolic tensor, and the table of PyTorch's operators."""
