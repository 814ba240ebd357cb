"""Windows over images and sequences, and resampling."""
