"""Mutated documents of the native format and the peer layer, with checksums that fit them."""

import base64
import collections
import json
import pathlib
import shutil
from random import Random

import msgspec
import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardkeep as sk
from support.hostile import attempt, campaign, judge, manifest_of, objects_of, rewrite_object, sealed
from support.mutation import mutated, mutated_bytes
from support.soak import LONG, count

FIELDS = {
    "kind": "own",
    "dtype": "float32",
    "shape": [2],
    "alias": ["w"],
    "device": "cuda",
    "buffer": True,
    "layout": 1,
    "replica": 1,
    "parts": 2,
    "holders": 0,
    "world_size": 2,
    "flattened": True,
    "rank_sets": [[[0, 2]]],
    "cuts": [[0, 0, 2]],
    "containers": [[["w"], "list", 1, None]],
}
"""What the catalog leaves out when it has its default."""


def plain_state():
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    w = torch.arange(6.0).view(2, 3)
    queue = collections.OrderedDict(a=(torch.ones(1), torch.zeros(0)))
    return {"model": model, "optim": optimizer, "w": w, "tied": w, (1, 2): [torch.ones(()), 3], "q": queue}


def values():
    return {
        "numbers": [1 << 70, float("nan"), 1j, range(5), torch.Size([2])],
        "containers": ({1: b"x"}, {2}, frozenset([3]), collections.deque([4], 5), collections.Counter("a")),
        "more": [collections.defaultdict(list), collections.OrderedDict(a=bytearray(1)), "\ud800"],
        "numpy": [np.arange(4).reshape(2, 2), np.float32(1), np.dtype([("a", "i4", (2,)), ("b", "S0")])],
        "named": [pathlib.PurePosixPath("a"), torch.float16, torch.device("cpu")],
    }


def sharded_state(rank):
    grid, row = init_device_mesh("cpu", (2, 1)), init_device_mesh("cpu", (2,))
    w = torch.arange(30.0).view(5, 6)
    return {
        "w": distribute_tensor(w, grid, [Shard(0), Shard(1)]),
        "columns": distribute_tensor(w + 30, row, [Shard(1)]),
        "copies": distribute_tensor(w + 60, row, [Replicate()]),
        "mine": sk.PerRank({"t": torch.full((2,), rank), "n": rank}),
        "step": 7,
        **({"stage": torch.ones(2)} if rank else {}),
    }


def blank_sharded():
    return {key: torch.zeros(5, 6) for key in ("w", "columns", "copies")} | {"mine": sk.PerRank(None)}


@pytest.fixture(scope="module")
def samples(ranks, tmp_path_factory):
    root = tmp_path_factory.mktemp("samples")

    def body(rank):
        sk.save(root / "sharded", sharded_state(rank))

    ranks.run(2, body)
    shutil.copytree(root / "sharded", root / "boxes")
    with manifest_of(root / "boxes") as body:
        catalog = body["catalog"]
        halves = [[[[0, 3 * rank], [5, 3]], [[rank, rank + 1]]] for rank in (0, 1)]
        catalog["layouts"][catalog["entries"][1]["layout"]] = {"type": "boxes", "boxes": halves}
    sk.save(root / "plain", plain_state())
    return root


@pytest.fixture(params=["plain", "sharded", "boxes"])
def sample(request, samples, tmp_path):
    folder = shutil.copytree(samples / request.param, tmp_path / request.param)
    blank = plain_state if request.param == "plain" else blank_sharded
    return folder, lambda random: judge(folder, random, blank)


def test_manifests(sample):
    folder, check = sample

    def mutate(random):
        body = json.loads((folder / "shardkeep.json").read_bytes())["body"]
        (folder / "shardkeep.json").write_bytes(sealed(mutated(body, random, FIELDS)))

    campaign(f"manifest, {folder.name}", count(20, 600), folder, mutate, check)


def test_object_headers(sample):
    folder, check = sample

    def mutate(random):
        def header(slots):
            if random.random() < 0.5:
                return mutated(slots, random)
            places = json.loads(slots["__metadata__"]["shardkeep.chunks"])
            slots["__metadata__"]["shardkeep.chunks"] = json.dumps(mutated(places, random))
            return slots

        rewrite_object(folder, random.randrange(len(objects_of(folder))), header=header)

    campaign(f"object header, {folder.name}", count(6, 150), folder, mutate, check)


def test_the_catalogs_of_per_rank_state(samples, tmp_path):
    folder = shutil.copytree(samples / "sharded", tmp_path / "own")

    def mutate(random):
        def chunk(path, data):
            return data if path else json.dumps(mutated(json.loads(data), random, FIELDS)).encode()

        rewrite_object(folder, random.randrange(2), chunk=chunk)

    campaign("per-rank catalog", count(8, 200), folder, mutate, lambda r: judge(folder, r, blank_sharded))


def test_values(tmp_path):
    sk.save(tmp_path, {"v": values()})
    tags = {"tuple": [], "range": [0, 1 << 60, 1], "bytes": "AA==", "pickle": "Ti4=", "opaque": "AA=="}

    def mutate(random):
        def chunk(path, data):
            if random.random() < 0.1:
                return mutated_bytes(data, random)
            return json.dumps(
                mutated(json.loads(data), random, tags if random.random() < 0.2 else ())
            ).encode()

        rewrite_object(tmp_path, 0, chunk=chunk)

    campaign("value", count(24, 2000), tmp_path, mutate, lambda _: attempt(sk.read, tmp_path))


@pytest.mark.filterwarnings("ignore:The peer layer needs")
def test_peer_indexes(tmp_path):
    uri = f"peer+file://{tmp_path}"
    sk.save(uri, plain_state())
    [path] = tmp_path.glob("peer-*.json")

    def mutate(random):
        path.write_bytes(sealed(mutated(json.loads(path.read_bytes())["index"], random), "index"))

    campaign("peer index", count(10, 250), tmp_path, mutate, lambda r: judge(uri, r, plain_state))


def test_a_part_of_a_rank_local_save_is_refused_or_joins_into_a_checkpoint_that_opens(ranks, tmp_path):
    cases = count(6, 150)

    def mutate(path, random):
        part = json.loads(path.read_bytes())["body"]
        summary = msgspec.msgpack.decode(base64.b64decode(part["summary"]))
        catalog = mutated(msgspec.msgpack.decode(summary["catalog"]), random, FIELDS)
        if random.random() < 0.7 and not any(len(word) > 18 for word in json.dumps(catalog).split()):
            summary["catalog"] = msgspec.msgpack.encode(catalog)
            part["summary"] = base64.b64encode(msgspec.msgpack.encode(summary)).decode()
        else:
            part = mutated(part, random)
        path.write_bytes(sealed(part))

    def body(rank):
        state, refused = sharded_state(rank), 0
        for seed in range(cases):
            folder, random = tmp_path / str(seed), Random(seed)
            if rank == 0:
                sk.save(folder, state, collective=False)
                mutate(next(folder.glob("*/parts/*.json")), random)
            dist.barrier()
            if rank == 1 and isinstance(
                attempt(sk.save, folder, state, collective=False), sk.CheckpointError
            ):
                refused += 1
                assert not (folder / "shardkeep.json").exists()
            elif rank == 1:
                sk.inspect(folder)
                attempt(sk.read, folder)
        return refused

    refused = ranks.run(2, body)[1]
    assert refused
    if LONG:
        print(f"\nrank-local part: {cases} cases, {cases - refused} joined")
