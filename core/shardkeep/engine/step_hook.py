"""Makes every optimizer's step wait for the snapshots that are still being copied."""

import os
from concurrent.futures import Future, wait
from functools import cache
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardkeep.tensors.torch_private import step_pre_hooks

_unfinished: set[Future[None]] = set()
os.register_at_fork(after_in_child=_unfinished.clear)


def delay_steps_until(staged: Future[None]) -> None:
    _register()
    _unfinished.add(staged)
    staged.add_done_callback(_unfinished.discard)


def await_staging() -> None:
    if _unfinished:
        wait(_unfinished.copy())


@cache
def _register() -> None:
    """The hook is never removed, because another thread may be iterating over torch's hooks."""
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _unfinished:
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
    if not callable(closure) or not is_torchs or step_pre_hooks(optimizer) > 1:
        return await_staging()

    # A closure runs the forward and backward pass, and torch's own optimizers change nothing before it.
    # Another hook might.
    def closure_then_wait() -> Any:
        loss = closure()
        await_staging()
        return loss

    return args[:1], kwargs | {"closure": closure_then_wait}
