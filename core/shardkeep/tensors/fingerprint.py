"""Checksums of live tensors, for comparing the copies on different ranks. Never stored."""

from collections.abc import Callable, Mapping, Sequence

import torch
import xxhash
from torch import Tensor

from shardkeep.planner.boxes import whole
from shardkeep.planner.entries import Entry
from shardkeep.planner.keys import Path
from shardkeep.planner.replicas import Fingerprints
from shardkeep.tensors.memory import copy, host_bytes, tensor_bytes, to_host
from shardkeep.tensors.shards import Leaf, Shard

_SLAB = 4 << 20
_DEVICE_SLAB = 32 << 20
# Arbitrary odd multipliers. Multiplying by an odd number permutes the 64-bit integers, so it loses no bits.
_MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85)


def fingerprint(data: bytes | Sequence[Shard]) -> bytes:
    return fingerprints([data])[0]


def fingerprints(many: Sequence[bytes | Sequence[Shard]]) -> list[bytes]:
    """Return a checksum of each encoded value, or of all elements of a rank's shards whatever their strides.

    An accelerator sums its own tensors, and the host waits for it only once.
    """
    digests = [xxhash.xxh3_64(data if isinstance(data, bytes) else b"") for data in many]
    sums: dict[torch.device, list[tuple[xxhash.xxh3_64, Tensor]]] = {}
    for digest, data in zip(digests, many, strict=True):
        for shard in () if isinstance(data, bytes) else sorted(data, key=lambda shard: shard.box):
            if (view := tensor_bytes(tensor := shard.tensor)) is not None:
                digest.update(view)
                continue
            box = whole(tuple(tensor.shape))
            for part in box.slabs((_SLAB if tensor.is_cpu else _DEVICE_SLAB) // tensor.element_size()):
                slab = tensor.detach()[part.within(box)]
                if tensor.is_cpu:
                    digest.update(host_bytes(to_host(slab, slab.dtype)))
                else:
                    sums.setdefault(slab.device, []).append((digest, _sum_on_device(slab)))
    for pairs in sums.values():
        for (digest, _), total in zip(pairs, torch.stack([t for _, t in pairs]).cpu().tolist(), strict=True):
            digest.update(total.to_bytes(8, signed=True))
    return [digest.digest() for digest in digests]


def _sum_on_device(slab: Tensor) -> Tensor:
    """Return the sum of the hashes of a slab's 64-bit words, each hashed together with its position."""
    padded = torch.zeros(-(-slab.nbytes // 16) * 16, dtype=torch.uint8, device=slab.device)
    copy(padded[: slab.nbytes].view(slab.dtype).view(slab.shape), slab)
    words = padded.view(torch.int64)
    scratch = torch.arange(1, len(words) + 1, device=slab.device)
    words.add_(scratch, alpha=_MIXERS[0])
    for mixer in (*_MIXERS[1:], None):
        words ^= torch.bitwise_right_shift(words, 32, out=scratch).bitwise_and_(0xFFFFFFFF)
        if mixer:
            words *= mixer
    return words.sum()


def fingerprints_of(leaves: Callable[[], Mapping[Path, Leaf]]) -> Fingerprints:
    """Return a function that gives entries' checksums on this rank, computed once for each entry."""
    known: dict[Path, bytes] = {}

    def of(entries: Sequence[Entry]) -> list[bytes]:
        new = [entry.path for entry in entries if entry.path not in known]
        known.update(zip(new, fingerprints([leaves()[path].data for path in new]), strict=True))
        return [known[entry.path] for entry in entries]

    return of
