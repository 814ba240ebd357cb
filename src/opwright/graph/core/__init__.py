"""What a program is made of: graphs, their tensors and their steps. Building and running both stand on it."""
