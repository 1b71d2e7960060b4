"""The differential harness: a resume by Shardkeep must equal one by `torch.save` and `load_state_dict`.

A job is two functions. `build(seed)` returns a dict of objects that have a `state_dict`, and
`step(state, number)` trains them on a batch that depends only on `number`.
"""

import copy

import torch
from torch.distributed.tensor import DTensor

import shardkeep as sk
from support.models import assert_same


def laid_bare(value):
    """`value` as plain data that shows each tensor's class, placements, device and inner tensors."""
    if isinstance(value, DTensor):
        return ["DTensor", str(value.placements), tuple(value.shape), laid_bare(value.to_local())]
    if isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__"):
        inner = {name: laid_bare(getattr(value, name)) for name in value.__tensor_flatten__()[0]}
        return [type(value).__name__, value.dtype, tuple(value.shape), inner]
    if isinstance(value, torch.Tensor):
        # Results pass between processes by pickle, which cannot load float8 tensors.
        dense = value.detach().to_dense().clone()
        return [value.device.type, dense.dtype, dense.view(torch.uint8) if dense.itemsize == 1 else dense]
    if isinstance(value, dict):
        return {key: laid_bare(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(laid_bare, value)]
    return copy.deepcopy(value)


def observed(state):
    """Each object's state dict, and what each optimizer holds, which its `state_dict` may convert."""
    seen = {key: item.state_dict() for key, item in state.items()}
    for key, item in state.items():
        if isinstance(item, torch.optim.Optimizer):
            seen[key, "held"] = [item.state.get(p) for group in item.param_groups for p in group["params"]]
    return laid_bare(seen)


def trained(state, step, numbers):
    for number in numbers:
        torch.manual_seed(number)
        step(state, number)
    return observed(state)


def save_both_ways(folder, build, step, *, rank=0, steps=3):
    """Train, save by both paths, and return what the unbroken run reaches."""
    state = build(0)
    trained(state, step, range(steps))
    sk.save(folder / "native", state)
    torch.save({key: item.state_dict() for key, item in state.items()}, folder / f"{rank}.pt")
    return trained(state, step, range(steps, 2 * steps))


def resume_both_ways(folder, build, step, *, rank=0, steps=3, sources=("native",)):
    """Compare the resumes, just after the load and after more training. Return what they reach."""

    def course(state):
        return observed(state), trained(state, step, range(steps, 2 * steps))

    plain = build(1)
    for key, saved in torch.load(folder / f"{rank}.pt", weights_only=False).items():
        plain[key].load_state_dict(saved)
    expected = course(plain)
    for source in sources:
        sk.load(folder / source, ours := build(2))
        assert_same(course(ours), expected, source)
    return expected[1]


def assert_resumes(ranks, folder, build, step, *, size=1, unbroken=True, **how):
    """Save and resume on `size` ranks. With one rank, the resume runs in another process than the save.

    `unbroken=False` is for objects whose own load does not continue the run that was saved.
    """
    steps = how.get("steps", 3)

    def save(rank):
        return save_both_ways(folder, build, step, rank=rank, steps=steps)

    def resume(rank):
        return resume_both_ways(folder, build, step, rank=rank, **how)

    if size == 1:
        # The number of threads changes the order of torch's sums, and the pool's ranks have one.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            reached = [save(0)]
        finally:
            torch.set_num_threads(threads)
    else:
        reached = ranks.run(size, save)
    resumed = ranks.run(size, resume)
    if unbroken:
        assert_same(resumed, reached)
