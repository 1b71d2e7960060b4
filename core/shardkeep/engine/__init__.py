"""Running plans: I/O threads, the memory budget, checksums, and moving bytes in and out of tensors."""
