"""What tests need in order to run on old releases of torch."""

import pytest
import torch


def needs_torch(version, reason):
    """A mark that skips a test which torch itself cannot run before `version`."""
    return pytest.mark.skipif(torch.__version__ < version, reason=f"before torch {version}, {reason}")


def not_on_torch(first, after, reason):
    """A mark that skips a test from torch `first` until, and not on, torch `after`."""
    return pytest.mark.skipif(first <= torch.__version__ < after, reason=f"on this torch, {reason}")


def let_hsdp_train_on_gloo():
    """Before torch 2.8, gloo cannot average and CPU streams have no events. FSDP2's HSDP needs both."""
    if torch.__version__ < "2.8":
        from torch.distributed.fsdp._fully_shard import _fsdp_collectives as fsdp

        # For float16, FSDP2 sums and divides.
        factors = fsdp._get_gradient_divide_factors
        fsdp._get_gradient_divide_factors = lambda shards, replicas, *_: factors(shards, replicas, torch.half)
        torch.cpu.Stream.record_event = lambda stream: torch.cpu.Event()
