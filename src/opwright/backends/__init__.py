"""What differs between kinds of device: loading code, allocating memory and launching."""
