"""Checksums of live tensors, for comparing the copies on different ranks. Never stored."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch
import xxhash
from torch import Tensor

from shardkeep.planner.boxes import whole
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path
from shardkeep.tensors.memory import copy, host_bytes, tensor_bytes, to_host
from shardkeep.tensors.shards import Leaf, Shard

_SLAB = 4 << 20
# Arbitrary odd multipliers. Multiplying by an odd number permutes the 64-bit integers, so it loses no bits.
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85)


def fingerprint(data: bytes | Sequence[Shard]) -> bytes:
    """Return a checksum of an encoded value, or of all elements of a rank's shards whatever their strides."""
    if isinstance(data, bytes):
        return xxhash.xxh3_64_digest(data)
    digest = xxhash.xxh3_64()
    for shard in sorted(data, key=lambda shard: shard.box):
        tensor = shard.tensor
        if (view := tensor_bytes(tensor)) is not None:
            digest.update(view)
            continue
        box = whole(tuple(tensor.shape))
        slabs = (tensor.detach()[slab.within(box)] for slab in box.slabs(_SLAB // tensor.element_size()))
        if tensor.is_cpu:
            for slab in slabs:
                digest.update(host_bytes(to_host(slab, slab.dtype)))
        else:
            digest.update(
                host_bytes(to_host(torch.stack([_sum_on_device(slab) for slab in slabs]), torch.int64))
            )
    return digest.digest()


def _sum_on_device(slab: Tensor) -> Tensor:
    """Checksum a slab on its device, so that only 8 bytes are copied to the host.

    Each 32-bit word (or byte) is hashed together with its position, and the hashes are summed.
    """
    dense = torch.empty(slab.shape, dtype=slab.dtype, device=slab.device)
    copy(dense, slab)
    flat = dense.view(-1).view(torch.uint8)
    words = (flat.view(torch.int32) if flat.numel() % 4 == 0 else flat).to(torch.int64)
    words += torch.arange(1, words.numel() + 1, device=slab.device) * _MIXERS[0]
    for mixer in _MIXERS[1:]:
        words ^= (words >> 32) & 0xFFFFFFFF
        words *= mixer
    words ^= (words >> 32) & 0xFFFFFFFF
    return words.sum()


def fingerprints_of(leaves: Mapping[Path, Leaf]) -> Callable[[Entry], bytes]:
    """Return a function that gives an entry's checksum on this rank, computed once for each entry."""
    by_path: Callable[[Path], bytes] = cache(lambda path: fingerprint(leaves[path].data))
    return lambda entry: by_path(entry.path)
