"""One rank's tensors as shards and bytes, with no knowledge of state or storage."""
