"""States and roots for tests of the Checkpointer."""

import json
from pathlib import Path

import torch

import shardkeep as sk


def state_at(step, run=0):
    return {"w": torch.full((300,), step + run / 10), "step": step, "run": run}


def fill(root, steps, run=0, **keywords):
    with sk.Checkpointer(root, **keywords) as ckpt:
        for step in steps:
            ckpt.save(step, state_at(step, run))


def resume(root, **keywords):
    """The step and the run that a new job restores."""
    state = state_at(-1)
    with sk.Checkpointer(root, **keywords) as ckpt:
        step = ckpt.restore(state)
    assert torch.equal(state["w"], state_at(state["step"], state["run"])["w"]) and step == state["step"]
    return step, state["run"]


def folders(root):
    """The steps that have a folder, whatever is in it."""
    names = (path.name.removeprefix("step-") for path in Path(root).glob("step-*"))
    return sorted(int(name) for name in names if name.isdigit())


def contents(root):
    """Every file but the root's own claims and index."""
    paths = (path for path in Path(root).rglob("*") if ".shardkeep" not in path.parts)
    return {path: path.read_bytes() for path in paths if path.is_file()}


def corrupt(root, step, part="data"):
    """Flip a byte in the manifest, of the last tensor in the last data object, or of one of the "weights"."""
    folder = Path(root) / f"step-{step}"
    if part == "weights":
        for path in folder.rglob("*.safetensors"):
            size = int.from_bytes((data := bytearray(path.read_bytes()))[:8], "little")
            slots = json.loads(data[8 : 8 + size])
            if name := next((name for name in slots if name.startswith("model.")), None):
                data[8 + size + slots[name]["data_offsets"][0]] ^= 1
                path.write_bytes(data)
        return
    path = folder / "shardkeep.json" if part == "manifest" else max(folder.rglob("*.safetensors"))
    data = bytearray(path.read_bytes())
    data[-100 if part == "manifest" else -200] ^= 1
    path.write_bytes(data)
