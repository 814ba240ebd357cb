"""`torch.compile(model, backend="opwright")`. PyTorch finds `backend.compile_graph` through an entry point."""
