"""The stages of a call, in order: `arguments`, `traces`, `instance`, and `execution` under `autograd`."""
