"""The device comes from the tensor. Nothing assumes CUDA."""

import pytest
import torch

import shardkeep as sk
from support.models import assert_same
from support.versions import needs_torch


class Average:
    def __init__(self, shadow=None):
        self.shadow = shadow

    def state_dict(self):
        return {"shadow": self.shadow}

    def load_state_dict(self, state):
        self.shadow = state["shadow"]


@needs_torch("2.10", "a device cannot be defined in Python")
def test_a_device_that_is_not_cuda(ranks, tmp_path):
    def body(rank):
        from support import devices
        from support.devices import on_device, to_cpu

        torch.manual_seed(0)
        weight, nudged = torch.randn(1024, 2050), torch.zeros(301, dtype=torch.uint8)
        nudged[-1] = rank
        values = {
            "weight": weight,
            "strided": weight[:9, :7].t(),
            "nudged": nudged,
            "swapped": torch.arange(2).roll(rank),
        }
        state = {name: on_device(value) for name, value in values.items()}
        parameter = torch.nn.Parameter(on_device(weight[0]), requires_grad=False)
        optimizer = torch.optim.SGD([parameter], momentum=0.9)
        optimizer.state[parameter] = {"momentum_buffer": on_device(weight[1]), "step": torch.tensor(3.0)}
        fresh = torch.optim.SGD([parameter], momentum=0.9)
        devices.forbid_cuda()

        sk.save(tmp_path, state | {"ema": Average(on_device(weight[2])), "optim": optimizer, "rng": sk.RNG()})
        assert devices.calls["synchronize"] > 0
        # Copies are compared where they are: only this rank's share of the writing leaves the device.
        assert devices.calls["bytes to host"] < 0.6 * weight.nbytes
        drawn = torch.rand(3, generator=torch.standin.generator)

        target = {name: on_device(torch.zeros_like(value)) for name, value in values.items()}
        ema = Average()
        sk.load(tmp_path, target | {"ema": ema, "optim": fresh, "rng": sk.RNG()})
        assert_same({name: to_cpu(tensor) for name, tensor in target.items()}, values)
        assert_same(to_cpu(ema.shadow), weight[2])
        assert_same(to_cpu(fresh.state[parameter]["momentum_buffer"]), weight[1])
        assert fresh.state[parameter]["step"].is_cpu
        assert torch.equal(torch.rand(3, generator=torch.standin.generator), drawn)

        # A file records no devices, and its hyperparameters say that the step count belongs on this one.
        optimizer.param_groups[0]["capturable"] = True
        optimizer.state[parameter]["step"] = torch.tensor(4.0)
        sk.save(f"torch+file://{tmp_path}.pt", {"optim": optimizer})
        sk.load(f"{tmp_path}.pt", {"optim": fresh})
        assert to_cpu(fresh.state[parameter]["step"]) == 4

    try:
        ranks.run(2, body)
    finally:
        ranks.close()
    assert sk.inspect(tmp_path).per_rank == ("nudged", "swapped", "rng")


class LazyGenerators:
    """Generators that behave as CUDA's do: until the device starts, seeds are queued behind all else."""

    def __init__(self, seed, current):
        self.states, self.queued = {}, []
        self.seeds = [(torch.tensor([seed + index], dtype=torch.uint8), index) for index in range(2)]
        self.current_device, self.device_count = lambda: current, lambda: 2

    def get_rng_state(self, index=None):
        self.states = self.states or {at: state for state, at in self.queued + self.seeds}
        return self.states[self.current_device() if index is None else index]

    def set_rng_state(self, state, index=None):
        index = self.current_device() if index is None else index
        self.states.update({index: state}) if self.states else self.queued.append((state, index))


@pytest.mark.parametrize(("current", "expected"), [(0, [10, 11]), (1, [20, 10])])
def test_generators_of_devices_that_are_idle_or_not_current(tmp_path, monkeypatch, current, expected):
    for call, device in ((sk.save, LazyGenerators(10, 0)), (sk.load, LazyGenerators(20, current))):
        monkeypatch.setattr("shardkeep.state.markers._accelerator", lambda device=device: ("cuda", device))
        call(tmp_path, {"rng": sk.RNG()})
    assert [device.get_rng_state(index).item() for index in range(2)] == expected


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs an accelerator")
def test_a_real_accelerator(tmp_path):
    from shardkeep.planner.boxes import whole
    from shardkeep.tensors.fingerprint import fingerprint
    from shardkeep.tensors.shards import Shard

    device = torch.accelerator.current_accelerator()
    state = {"big": torch.randn(4096, 4099, device=device), "strided": torch.randn(5, 7, device=device).t()}
    sk.save(tmp_path, state | {"rng": sk.RNG()})
    drawn = torch.rand(3, device=device)
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    sk.load(tmp_path, target | {"rng": sk.RNG()})
    assert_same(target, state)
    assert torch.equal(torch.rand(3, device=device), drawn)

    def digest(tensor):
        return fingerprint([Shard(whole(tuple(tensor.shape)), tensor)])

    assert digest(target["big"]) == digest(state["big"])
    target["big"][-1, -1] += 1
    assert digest(target["big"]) != digest(state["big"])
