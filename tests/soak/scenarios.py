"""What the campaigns disturb. Each scenario goes from the state `OLD`, or from nothing, to `NEW`.

The methods are called on every rank of a job, or in a process with no group.
"""

import importlib
import pkgutil
import re
import tempfile
from dataclasses import dataclass, field
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import shardkeep as sk
import shardkeep_backends
from soak.places import Place
from support.models import assert_same

BLANK, OLD, NEW, NEXT = range(4)
NAMES = {None: "none", OLD: "old", NEW: "new"}
PATIENT = 60
"""The timeout of a call that is not to be disturbed."""


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def barrier():
    if dist.is_initialized():
        dist.barrier()


@cache
def _matrix(seed, rows):
    """Random, but such that FP8 in blocks holds it exactly: every block has the largest code."""
    codes = torch.randint(1, 127, (rows, 128), generator=torch.Generator().manual_seed(seed))
    codes[:, 0] = 126
    return codes.to(torch.uint8).view(torch.float8_e4m3fn).float() * 2.0**-seed


def sharded(whole):
    if not dist.is_initialized():
        return whole.clone()
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    local = whole.chunk(dist.get_world_size())[rank()].clone()
    return DTensor.from_local(local, mesh, [Shard(0)], shape=whole.shape, stride=whole.stride())


def _plain(state):
    return {
        key: leaf.to_local() if isinstance(leaf, DTensor) else getattr(leaf, "value", leaf)
        for key, leaf in state.items()
    }


@dataclass(frozen=True)
class Scenario:
    prefix: str = ""
    replaces: bool = True
    options: dict = field(default_factory=dict)
    file: str = "run"
    call: str = "save"
    rows: int = 384
    per_rank: bool = True

    @property
    def in_place(self):
        """Whether the old checkpoint must go before the new one is written."""
        return self.prefix.startswith("hf") and self.file == "run"

    def state(self, seed):
        state = {
            "up.weight": sharded(_matrix(seed, self.rows)),
            "down.weight": sharded(_matrix(seed + 10, 384)),
            "bias": _matrix(seed + 20, 1)[0].clone(),
        }
        if not self.prefix.startswith("hf"):
            state["step"] = seed
        if self.per_rank and self.prefix in ("", "peer+"):
            state["data"] = sk.PerRank(f"{seed} on {rank()}")
        return state

    def prepare(self, place):
        if self.replaces:
            self._save(place, OLD, PATIENT)
        barrier()

    def act(self, place, timeout=PATIENT, seed=NEW):
        self._save(place, seed, timeout, overwrite=self.replaces)

    def go_on(self, place):
        """The save after the trouble, to which all that was abandoned is stale."""
        stale = {"stale_after": 1e-6} if place.server and self.prefix in ("", "dcp+") else {}
        self._save(place, NEXT, PATIENT, overwrite=True, **stale)
        barrier()

    def found(self, place):
        """The seed of the state that loads, whose every bit is checked. None when nothing is committed."""
        state = self.state(BLANK)
        try:
            sk.load(self._uri(place), state, timeout=PATIENT, options=self._reading(place))
        except sk.CheckpointNotFoundError:
            return None
        return self.seed_of(state)

    def latest(self, place):
        """`found`, for a reader that others may overtake."""
        return self.found(place)

    def seed_of(self, state):
        # Each seed has its own scale.
        seed = round(torch.log2(448 / state["bias"][0]).item()) - 20
        assert seed != BLANK
        assert_same(_plain(state), _plain(self.state(seed)))
        return seed

    def _uri(self, place):
        node = f"/node{rank()}" if self.prefix == "peer+" else ""
        return f"{self.prefix}{place.uri}{node}/{self.file}"

    def _reading(self, place):
        return place.options | ({"node": f"node{rank()}", "repair": False} if self.prefix == "peer+" else {})

    def _save(self, place, seed, timeout, overwrite=False, **options):
        uri, state = self._uri(place), self.state(seed)
        options = self._reading(place) | self.options | options
        keywords = {"overwrite": overwrite, "timeout": timeout, "options": options}
        if self.call == "async_save":
            sk.async_save(uri, state, **keywords).result()
        else:
            sk.save(uri, state, collective=self.call != "alone", **keywords)


@dataclass(frozen=True)
class Retaining(Scenario):
    """A `Checkpointer` that keeps one step, so that each save is followed by a prune."""

    def found(self, place):
        with self._checkpointer(place, PATIENT) as ckpt:
            steps = ckpt.steps()
            for step in [*steps[:-1], None]:
                state = self.state(BLANK)
                restored = ckpt.restore(state, step)
                assert restored is None or self.seed_of(state) == restored
        assert restored == max(steps, default=None)
        return restored

    def latest(self, place):
        state = self.state(BLANK)
        with self._checkpointer(place, PATIENT) as ckpt:
            return ckpt.restore(state) and self.seed_of(state)

    def _checkpointer(self, place, timeout, **options):
        options = self._reading(place) | self.options | options
        keywords = {"incremental": isinstance(self, Incremental), "timeout": timeout, "options": options}
        return sk.Checkpointer(self._uri(place), keep_last=1, **keywords)

    def _save(self, place, seed, timeout, overwrite=False, **options):
        with self._checkpointer(place, timeout, **options) as ckpt:
            ckpt.save(seed, self.state(seed))


@dataclass(frozen=True)
class Incremental(Retaining):
    """The same, with a frozen tensor that the disturbed save takes from the step before."""

    def state(self, seed):
        frozen = _matrix(30, 1024)
        return super().state(seed) | {"frozen": sharded(frozen * (seed != BLANK))}

    def prepare(self, place):
        # Only the second of these saves puts the frozen tensor in an object of its own.
        with self._checkpointer(place, PATIENT) as ckpt:
            for step in (OLD - 1, OLD):
                ckpt.save(step, self.state(OLD))
        barrier()

    def _save(self, place, seed, timeout, overwrite=False, **options):
        with self._checkpointer(place, timeout, **options) as ckpt:
            ckpt.restore({"step": 0})
            ckpt.save(seed, self.state(seed))


_TWO_FILES = {"max_shard_size": 200_000}
_NAMED = {"weight_map": {name: f"{name}.safetensors" for name in ("up.weight", "down.weight", "bias")}}

SCENARIOS = {
    "save": Scenario(replaces=False),
    "overwrite": Scenario(),
    "async": Scenario(call="async_save"),
    "rank-local": Scenario(call="alone"),
    "multipart": Scenario(rows=24576, options={"memory_budget": "64MiB"}),
    "hf": Scenario("hf+", replaces=False, options=_NAMED),
    "hf-overwrite": Scenario("hf+", options=_TWO_FILES),
    "hf-per-rank": Scenario("hf+", options={"consolidate": False}),
    "hf-file": Scenario("hf+", file="run.safetensors"),
    "hfq": Scenario("hfq+", replaces=False),
    "dcp": Scenario("dcp+"),
    "torch": Scenario("torch+", file="run.pt"),
    "peer": Scenario("peer+"),
    "prune": Retaining(),
    "peer-prune": Retaining("peer+"),
    "incremental": Incremental(),
    "peer-incremental": Incremental("peer+"),
    "zstd": Scenario("zstd+"),
}


def rehearse():
    """Import all that the scenarios need."""
    for package in (sk, shardkeep_backends):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not re.search(r"__main__|\.(cli|integrations|testing|hub|gcs)\b", module.name):
                importlib.import_module(module.name)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as folder:
        for name in ("async", "hfq", "dcp", "torch", "peer", "prune", "zstd"):
            SCENARIOS[name].act(place := Place.at(folder) / name)
            assert SCENARIOS[name].found(place) == NEW
    dist.destroy_process_group()
