"""What PyTorch asks of a PrivateUse1 back end: hooks, storages and the module `torch.ocl`."""
