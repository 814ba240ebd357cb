"""Gradients, tangents and batching, each a map from index IR to index IR."""
