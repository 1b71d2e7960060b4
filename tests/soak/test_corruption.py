"""Random damage to native checkpoints. None may load as wrong data, and `verify` names the file."""

import random
import shutil

import pytest
import torch

import shardkeep as sk
from soak.aftermath import report
from soak.scenarios import rank, sharded
from support.models import assert_same
from support.soak import count

BLOCK = 2 << 20


def state_of(kind, seed):
    generator = torch.Generator().manual_seed(seed)

    def noise(*shape):
        return torch.randn(*shape, generator=generator)

    if kind == "plain":
        # More than two checksum blocks, and subtrees with objects of their own.
        return {
            "model": {"w": noise(1100, 1000), "b": noise(9)},
            "optim": {"m": noise(300_000)},
            "step": seed,
        }
    if kind == "sharded":
        return {"model": {f"w{n}": sharded(noise(64, 33)) for n in range(4)} | {"b": noise(500).bfloat16()}}
    if kind == "per-rank":
        own = {"position": (seed, rank()), "buffer": noise(2, 300)[rank()].clone()}
        return {"w": noise(100), "data": sk.PerRank(own)}
    return {
        f"v{n}": value for n, value in enumerate([seed, seed / 7, f"run {seed}", {seed: [b"x" * 99, None]}])
    }


def save_two(kind, folder):
    for seed in (1, 2):
        sk.save(folder / str(seed), state_of(kind, seed))


def region_of(path, data, chance):
    """The name and the range of a part of a file."""
    if path.suffix == ".json":
        return "manifest", 0, len(data)
    header = 8 + int.from_bytes(data[:8], "little")
    return chance.choice(
        [("header", 0, header), ("data", header, len(data)), ("table", len(data) - 8, len(data))]
    )


def damage(root, earlier, chance):
    """Spoil a file. Returns how, and the name of each file that has changed."""
    files = sorted(root.rglob("*.safetensors"))
    path = chance.choice([root / "shardkeep.json", chance.choice(files), chance.choice(files)])
    data = bytearray(before := path.read_bytes())
    region, start, stop = region_of(path, data, chance)
    at, length = chance.randrange(start, stop), int(2 ** chance.uniform(0, 13))
    run = slice(at, min(at + length, len(data)))
    how = chance.choice(["flip"] * 3 + ["zeros", "noise", "cut", "grow", "shift", "blocks", "stale", "swap"])
    changed = [path]
    if how == "flip":
        data[at] ^= 1 << chance.randrange(8)
    elif how in ("zeros", "noise"):
        data[run] = (bytes if how == "zeros" else chance.randbytes)(len(data[run]))
    elif how == "cut":
        del data[at:]
    elif how == "grow":
        data += b"\0" + chance.randbytes(length - 1)
    elif how == "shift":
        data[at:] = data[at + 1 :] + data[at : at + 1]
    elif how == "blocks":
        size = BLOCK if stop - start > 2 * BLOCK else (stop - start) // 2
        data[start : start + 2 * size] = data[start + size : start + 2 * size] + data[start : start + size]
    elif how == "stale":
        data = next(earlier.rglob(path.name)).read_bytes()
    else:
        other = chance.choice([file for file in [*files, root / "shardkeep.json"] if file != path])
        data = other.read_bytes()
        other.write_bytes(before)
        changed.append(other)
    if data == before:
        return damage(root, earlier, chance)
    path.write_bytes(data)
    return f"{how} in {'a file' if how in ('grow', 'stale', 'swap') else region}", [p.name for p in changed]


def blank_like(node):
    if isinstance(node, dict):
        return {key: blank_like(child) for key, child in node.items()}
    return torch.zeros_like(node) if isinstance(node, torch.Tensor) else None


def loaded(root, expected):
    """Per-rank state is loaded as `read` shows it: that of all ranks."""
    state = blank_like(expected)
    if "data" in state:
        state["data"] = sk.PerRank(None, on_resize=lambda values, *_: dict(enumerate(values)))
    sk.load(root, state)
    return {key: getattr(leaf, "value", leaf) for key, leaf in state.items()}


def converted(root, target):
    shutil.rmtree(target, ignore_errors=True)
    try:
        sk.convert(root, target)
    except sk.CorruptCheckpointError:
        assert not [path for path in target.rglob("*") if path.is_file()]
        raise
    return sk.read(target)


@pytest.mark.parametrize("kind", ["plain", "sharded", "per-rank", "values"])
def test_damage_never_loads_as_wrong_data(launcher, tmp_path, kind):
    launcher.run(2 if kind in ("sharded", "per-rank") else 1, save_two, kind, tmp_path)
    earlier, sound, root = tmp_path / "1", tmp_path / "2", tmp_path / "damaged"
    expected = sk.read(sound)
    ways = [sk.read, lambda root: loaded(root, expected), lambda root: converted(root, tmp_path / "out")]
    for way in ways:
        assert_same(way(sound), expected)
    kinds, outcomes = [], []
    for seed in range(count(8, 250)):
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(sound, root)
        how, names = damage(root, earlier, random.Random(f"{kind} {seed}"))
        with pytest.raises(sk.CorruptCheckpointError) as raised:
            sk.verify(root)
        if "shardkeep.json" in names:
            # An earlier save's manifest is sound. What is wrong is that its objects are not there.
            names = ["does not exist" if how.startswith("stale") else "shardkeep.json"]
        assert all(name in str(raised.value) for name in names), (seed, how)
        refusals = 0
        for way in ways:
            try:
                assert_same(way(root), expected, f"{how}, seed {seed}")
            except sk.CorruptCheckpointError:
                refusals += 1
        # Only bytes after an object's end are never read.
        assert refusals == len(ways) or how.startswith("grow"), (seed, how)
        kinds.append(how.split()[-1])
        outcomes.append("refused" if refusals else "loaded right")
    report(f"corruption {kind}", outcomes)
    report("  by place", kinds)
