"""Each check runs on every rank, with that rank's device and a folder that they share."""

import shutil
from itertools import product

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import shardkeep as sk

TIMEOUT = {"timeout": 60}
EXECUTORS, STAGINGS = ("thread", "process"), ("blocking", "overlapped")


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def sharded(whole, device, dim=0):
    """Like `distribute_tensor`, with no collective."""
    parts = [*whole.chunk(dist.get_world_size(), dim), *[whole.narrow(dim, 0, 0)] * dist.get_world_size()]
    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    local = parts[dist.get_rank()].clone(memory_format=torch.contiguous_format).to(device)
    return DTensor.from_local(local, mesh, [Shard(dim)], shape=whole.shape, stride=whole.stride())


def require_equal(found, expected):
    found, expected = (t.to_local() if isinstance(t, DTensor) else t for t in (found, expected))
    torch.testing.assert_close(found.detach().cpu(), expected.detach().cpu(), rtol=0, atol=0)


def keep_busy(device):
    """Queue work that outlasts the next calls, so that whatever does not wait for it sees old values."""
    matrix = torch.ones((4096, 4096) if device.type == "cuda" else (8, 8), device=device)
    for _ in range(20):
        matrix @ matrix


def fsdp2(device, folder):
    """FSDP2 trains through every kind of save, and resumes from each with the same losses."""

    def build(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4)), nn.Linear(1024, 1)).to(device)
        mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return {"model": model, "optim": torch.optim.AdamW(model.parameters(), fused=True)}

    def train(state, step):
        loss = state["model"](noise(16, 1024, seed=step).to(device)).square().mean()
        loss.backward()
        state["optim"].step()
        state["optim"].zero_grad()
        return loss.detach()

    state, kinds = build(0), [None, *product(EXECUTORS, STAGINGS)]
    losses = [train(state, 0)]
    for step, kind in enumerate(kinds, 1):
        options = dict(zip(("executor", "staging"), kind or (), strict=False))
        (sk.async_save if kind else sk.save)(folder / str(step), state, options=options, **TIMEOUT)
        losses.append(train(state, step))
    losses.append(train(state, len(losses)))
    sk.wait()
    for step in range(1, len(kinds) + 1):
        sk.load(folder / str(step), fresh := build(step), **TIMEOUT)
        for later in (step, step + 1):
            torch.testing.assert_close(train(fresh, later), losses[later])


def mutation(device, folder):
    """With both executors, the state may change straight after the call."""
    for executor in EXECUTORS:
        state = {"w": sharded(torch.zeros(4096, 4099), device), "t": torch.zeros(512, 256, device=device).t()}
        keep_busy(device)
        for tensor in state.values():
            tensor.add_(1)
        saving = sk.async_save(folder / executor, state, options={"executor": executor}, **TIMEOUT)
        for tensor in state.values():
            tensor.add_(1)
        saving.result()
        assert all(tensor.eq(1).all() for tensor in sk.read(folder / executor).values())


def overlapped(device, folder):
    """With overlapped staging, buffers may change at once, and the optimizer's step waits for the copy."""
    for executor in EXECUTORS:
        model = nn.ParameterDict({"w": noise(4096, 2048).to(device)})
        model.register_buffer("seen", torch.zeros(3, device=device))
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        model.w.grad = torch.ones_like(model.w)
        options = {"executor": executor, "staging": "overlapped"}
        keep_busy(device)
        model.seen.add_(1)
        saving = sk.async_save(folder / executor, {"m": model, "o": optimizer}, options=options, **TIMEOUT)
        model.seen.add_(1)
        optimizer.step()
        assert saving.staged.done()
        saving.result()
        saved = sk.read(folder / executor, "m")["m"]
        require_equal(saved["w"], noise(4096, 2048))
        require_equal(saved["seen"], torch.ones(3))


def side_streams(device, folder):
    """A write that is still queued on another stream is saved, and does not make replicas look different."""
    module = torch.get_device_module(device)
    for save in (sk.save, sk.async_save):
        state = {"w": torch.zeros(1 << 20, device=device)}
        module.synchronize()
        with module.stream(module.Stream()):
            if dist.get_rank() == 1:
                keep_busy(device)
            state["w"].add_(1)
        if dist.get_rank() == 0:
            module.synchronize()
        save(folder / save.__name__, state, **TIMEOUT)
        sk.wait()
        assert not sk.inspect(folder / save.__name__).per_rank
        require_equal(sk.read(folder / save.__name__)["w"], torch.ones(1 << 20))


def tied_and_empty_shards(device, folder):
    """A tie holds on a rank whose shard is empty, also with collective=False."""
    weight = sharded(noise(1, 64), device)
    for collective in (True, False):
        uri = folder / str(collective)
        sk.save(uri, {"embed": weight.detach(), "head": weight.detach()}, collective=collective, **TIMEOUT)
        dist.barrier()
        assert not sk.inspect(uri).per_rank
        sk.load(uri, state := {"embed": torch.zeros(1, 64), "head": torch.zeros(1, 64)}, group=sk.ALONE)
        require_equal(state["head"], noise(1, 64))


def casts_and_resharding(device, folder):
    """Casts and strided tensors give the CPU's bits, and rows load as columns."""
    whole = noise(2050, 4100)
    for save in (sk.save, sk.async_save):
        state = {"w": sharded(whole, device), "t": whole.to(device).t()}
        save(uri := folder / save.__name__, state, options={"dtype": "bfloat16"}, **TIMEOUT)
        sk.wait()
        state = {"w": sharded(whole * 0, device, 1), "t": torch.zeros(2050, 4100, device=device).t()}
        sk.load(uri, state, **TIMEOUT)
        require_equal(state["w"], sharded(whole.bfloat16().float(), device, 1))
        require_equal(state["t"], whole.bfloat16().float().t())


def rng(device, folder):
    """The device's random generator is restored."""
    torch.manual_seed(dist.get_rank())
    torch.rand(3, device=device)
    sk.save(folder, {"rng": sk.RNG()}, **TIMEOUT)
    drawn = torch.rand(5, device=device)
    sk.load(folder, {"rng": sk.RNG()}, **TIMEOUT)
    require_equal(torch.rand(5, device=device), drawn)


def peer(device, folder):
    """peer+ survives the loss of a node's disk."""
    node = f"node{dist.get_rank()}"
    uri, keywords = f"peer+file://{folder}/{node}", {"options": {"node": node}, **TIMEOUT}
    sk.async_save(uri, {"w": sharded(noise(2048, 2048), device)}, **keywords).result()
    if dist.get_rank() == 1:
        shutil.rmtree(folder / node)
    sk.load(uri, state := {"w": sharded(torch.zeros(2048, 2048), device)}, **keywords)
    require_equal(state["w"], sharded(noise(2048, 2048), device))


def transfer(device, folder):
    """transfer sends live weights to another rank, and casts them."""
    for step in range(2):
        sent = {"w": noise(2050, 4100, seed=step), "t": noise(7, 9, seed=step).t()}
        state = {key: tensor.to(device, copy=True) for key, tensor in sent.items()}
        if dist.get_rank() == 1:
            state = {key: torch.zeros_like(tensor, dtype=torch.bfloat16) for key, tensor in state.items()}
        keep_busy(device)
        for tensor in state.values():
            tensor.neg_()
        sk.transfer(state, senders=[0], receivers=[1], **TIMEOUT)
        for key, tensor in state.items():
            require_equal(tensor, -sent[key].to(tensor.dtype))


WITH_COLLECTIVES = [fsdp2]
WITHOUT_COLLECTIVES = [
    mutation,
    overlapped,
    side_streams,
    tied_and_empty_shards,
    casts_and_resharding,
    rng,
    peer,
    transfer,
]
