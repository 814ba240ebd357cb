"""OpenCL devices, their memory and their programs. Nothing here registers the PyTorch device."""
