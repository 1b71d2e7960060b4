"""Editing stored checkpoints with their checksums made right again, and judging what the calls then do."""

import json
import os
import re
import resource
import struct
import time
from collections import Counter, deque
from contextlib import contextmanager
from random import Random
from unittest.mock import patch

import torch
import xxhash

import shardkeep as sk
from shardkeep.backend import StoreBackend, StoreWrapper
from shardkeep_backends.stores.filesystem import FileStore
from support.faults import plugin
from support.soak import LONG

FOREIGN = re.compile(r"Could not .*: [A-Za-z]*(Error|Exception|Iteration|BadZipFile|error)\b")
"""How an error that no code of ours expected is passed on."""


@contextmanager
def capped_memory(extra=3 << 30):
    """A failure to bound an allocation then fails the test, and not the machine."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    with open("/proc/self/status") as status:
        used = int(re.search(r"VmData:\s*(\d+)", status.read())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + extra, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@contextmanager
def unmapped(path):
    """A URI for a local path that is read by offsets, as an object store's is."""

    class Remote(StoreWrapper):
        def local_path(self, key):
            return None

    with plugin(StoreBackend(["remote"], lambda context: Remote(FileStore(context)))):
        yield f"remote://{path}"


def sealed(body, field="body", version=1):
    text = json.dumps(body).encode()
    checksum = xxhash.xxh3_64_hexdigest(b"%d:%s" % (version, text))
    head = {"format": "shardkeep", "version": version, "checksum": checksum}
    return json.dumps(head).encode()[:-1] + b',"%s":%s}' % (field.encode(), text)


@contextmanager
def manifest_of(folder):
    """The manifest's body, to change in place."""
    body = json.loads((folder / "shardkeep.json").read_bytes())["body"]
    yield body
    (folder / "shardkeep.json").write_bytes(sealed(body))


def split_safetensors(data):
    length = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + length]), data[8 + length :]


def safetensors_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text


def objects_of(folder):
    """The path of each of the manifest's objects."""
    body, numbers, paths = json.loads((folder / "shardkeep.json").read_bytes())["body"], Counter(), []
    for rank, label, *_ in body["objects"]:
        paths.append(folder / f"shardkeep-{body['id']}/{rank:05}-{numbers[rank]}-{label}.safetensors")
        numbers[rank] += 1
    return paths


def rewrite_object(folder, number, *, header=None, chunk=None):
    """Pass a native object's header through `header`, and each chunk through `chunk(path, data)`."""
    path = objects_of(folder)[number]
    slots, data = split_safetensors(path.read_bytes())
    places = json.loads(slots["__metadata__"]["shardkeep.chunks"])
    pieces, position = [], 0
    for slot, (key, _) in zip(list(slots.values())[1:-1], places, strict=True):
        old = data[slice(*slot["data_offsets"])]
        pieces.append(chunk(key, old) if chunk else old)
        slot["shape"] = slot["shape"] if pieces[-1] == old else [len(pieces[-1])]
        slot["data_offsets"] = [position, position := position + len(pieces[-1])]
    table = b"".join(struct.pack("<Q", xxhash.xxh3_64_intdigest(piece)) for piece in pieces)
    slots["__checksums__"]["data_offsets"] = [position, position + len(table)]
    head = safetensors_header(header(slots) if header else slots)
    path.write_bytes(head + b"".join(pieces) + table)
    with manifest_of(folder) as body:
        body["objects"][number][2:5] = path.stat().st_size, len(head), xxhash.xxh3_64_hexdigest(head + table)


def attempt(call, *arguments, **keywords):
    """The result, or an error of ours that some code meant to raise."""
    try:
        return call(*arguments, **keywords)
    except sk.CheckpointError as error:
        if FOREIGN.search(str(error)):
            raise
        return error


def tensors_in(tree, path=()):
    if isinstance(tree, torch.Tensor):
        flat = tree.resolve_conj().resolve_neg().contiguous().as_strided((tree.numel(),), (1,))
        yield path, (tree.dtype, tuple(tree.shape), bytes(flat.view(torch.uint8).numpy()))
    elif isinstance(tree, dict | list | tuple | deque):
        for key, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from tensors_in(child, (*path, repr(key)))


def read_over(byte, uri):
    """`read`, with new memory filled first, so that an element that is never read shows."""
    empty = torch.empty

    def filled(*arguments, **keywords):
        tensor = empty(*arguments, **keywords)
        if tensor.is_cpu and tensor.nbytes < 1 << 20:
            tensor.untyped_storage().fill_(byte)
        return tensor

    with patch("torch.empty", filled):
        return attempt(sk.read, uri)


def judge(uri, random, blank=dict):
    """Make every call. What `read` gives, if it gives anything, is what all the others must agree with."""
    info = attempt(sk.inspect, uri)
    if isinstance(info, sk.CheckpointError):
        return info
    attempt(sk.verify, uri)
    attempt(sk.load, uri, blank(), options={"on_resize": "first"})
    state = read_over(0x55, uri)
    format = random.choice(["native", "native", "torch", "dcp", "hf"])
    copy = f"{format}+memory://fuzz/{format}"
    converted = attempt(sk.convert, uri, copy, overwrite=True)
    if isinstance(state, sk.CheckpointError):
        return state
    found = dict(tensors_in(state))
    assert dict(tensors_in(read_over(0xAA, uri))) == found
    if not isinstance(converted, sk.CheckpointError):
        assert {*dict(tensors_in(sk.read(copy))).values()} == {*found.values()}
    return state


def campaign(name, cases, folder, mutate, check):
    """Run `mutate(random)` and `check(random)` for each seed, with the folder put back in between.

    `FUZZ_SEEDS=first:count` runs other seeds.
    """
    first, cases = map(int, os.environ.get("FUZZ_SEEDS", f"0:{cases}").split(":"))
    originals = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    outcomes, failures, slowest = Counter(), {}, 0.0
    assert not isinstance(check(Random(0)), sk.CheckpointError)
    with capped_memory():
        for seed in range(first, first + cases):
            random = Random(seed)
            mutate(random)
            start = time.process_time()
            try:
                outcomes["refused" if isinstance(check(random), sk.CheckpointError) else "read"] += 1
            except Exception as error:
                error.add_note(f"{name}, seed {seed}")
                failures.setdefault(re.sub(r"\d+", "", str(error))[:200], error)
            slowest = max(slowest, time.process_time() - start)
            for path, data in originals.items():
                if path.read_bytes() != data:
                    path.write_bytes(data)
    if failures:
        raise ExceptionGroup(f"{name} found faults", list(failures.values()))
    assert outcomes["refused"], "No change reached a check."
    if LONG:
        print(f"\n{name}: {cases} cases, {outcomes['read']} read, slowest {slowest:.2f} s of CPU")
