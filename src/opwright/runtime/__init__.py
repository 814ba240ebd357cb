"""Turning generated code into something that runs, and keeping it on disk."""
