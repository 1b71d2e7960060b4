"""Low-level work on one rank's tensors, with no knowledge of training state or storage.

`shards` splits any kind of tensor into the regions that this rank holds. `memory` allocates, copies and views
tensors as bytes. `fingerprint` checksums them, `devices` has streams and pinned memory, and `torch_private`
isolates torch's private API and versions.
"""
