"""Overruling the strategies' decisions by measurement."""
