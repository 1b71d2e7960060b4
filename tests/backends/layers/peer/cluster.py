"""Nodes as folders of one machine, and states whose every byte can be checked without a collective."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

import shardkeep as sk
from shardkeep.coordinator.link import Link


@dataclass(frozen=True)
class Cluster:
    """Rank `r` runs on node `nodes[r]`, whose disk is the folder of that name under `root`."""

    root: Path
    nodes: str
    name: str = "run"

    def on(self, nodes):
        """The same disks, with the ranks on other nodes."""
        return replace(self, nodes=nodes)

    def named(self, name):
        return replace(self, name=name)

    def folder(self, node):
        return self.root / node / self.name

    @property
    def node(self):
        return self.nodes[dist.get_rank()]

    @property
    def uri(self):
        return f"peer+file://{self.folder(self.node)}"

    def options(self, **options):
        return {"node": self.node, **options}

    def save(self, state, *, overwrite=False, timeout=30, group=None, **options):
        options = self.options(**options)
        return sk.save(self.uri, state, overwrite=overwrite, timeout=timeout, group=group, options=options)

    def load(self, state, *, group=None, **options):
        return sk.load(self.uri, state, timeout=30, group=group, options=self.options(**options))

    def restores(self, seed, *, dim=0, rows=600, **options):
        """Load into a blank state, and check that it is the one of `seed`."""
        state = make_state(None, dim=dim, rows=rows)
        report = self.load(state, **options)
        assert_is(state, seed, dim=dim, rows=rows)
        return report

    def wipe(self, nodes):
        with between_calls() as leader:
            for node in nodes if leader else ():
                shutil.rmtree(self.root / node)

    def copies(self, pattern="*.safetensors"):
        """The nodes that have each object, by its path within the checkpoint."""
        found = {}
        for disk in sorted(self.root.iterdir()):
            for path in (disk / self.name).rglob(pattern):
                if path.is_file():
                    found.setdefault(str(path.relative_to(disk / self.name)), []).append(disk.name)
        return found

    def file(self, node, pattern):
        """The largest file on a node that matches."""
        return max(self.folder(node).rglob(pattern), key=lambda path: path.stat().st_size)


@contextmanager
def between_calls():
    """Every rank is idle in this block. It gives True on the one that may change the disks."""
    dist.barrier()
    yield dist.get_rank() == 0
    dist.barrier()


def whole_weight(seed, rows=600):
    return (torch.arange(rows * 1000, dtype=torch.int32) * (2 * seed + 1)).view(rows, 1000)


def make_state(seed, *, dim=0, rows=600):
    """A tensor that is sharded over the world, a replicated one, and a value. No seed gives zeros."""
    weight = torch.zeros(rows, 1000, dtype=torch.int32) if seed is None else whole_weight(seed, rows)
    world = dist.get_world_size()
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    local = weight.chunk(world, dim)[dist.get_rank()].contiguous()
    return {
        "model": {
            "weight": DTensor.from_local(local, mesh, [Shard(dim)], shape=weight.shape, stride=(1000, 1)),
            "bias": weight[:9].clone(),
        },
        "step": seed,
    }


def assert_is(state, seed, **layout):
    expected = make_state(seed, **layout)
    assert state["step"] == seed
    assert torch.equal(state["model"]["bias"], expected["model"]["bias"])
    assert torch.equal(state["model"]["weight"].to_local(), expected["model"]["weight"].to_local())


def flip(path, position):
    with path.open("r+b") as file:
        file.seek(position)
        byte = file.read(1)[0]
        file.seek(position)
        file.write(bytes([byte ^ 1]))


def noisy_wire():
    """Flips a bit of every large message that this rank receives."""
    start_receive = Link.start_receive

    def noisy(self, rank, tag, into):
        arrived = start_receive(self, rank, tag, into)

        def wait():
            arrived()
            if len(into) > 100_000:
                into[70_000] ^= 1

        return wait

    return patch.object(Link, "start_receive", noisy)
