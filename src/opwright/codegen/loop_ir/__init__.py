"""The loop IR: what lowering builds and the emitters print."""
