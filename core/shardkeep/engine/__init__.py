"""Moving bytes between tensors, stores and ranks: I/O threads, the memory budget and checksums."""
