"""How version_2/ was made: `cd tests && python -m release.write_version_2`. It replaces nothing."""

from pathlib import Path

import torch
from torch import nn

import shardkeep as sk

FOLDER = Path(__file__).with_name("version_2")
KEY = {"encrypt_keys": bytes(range(32))}


def weights(blocks=False):
    """Exact in any torch. Each tensor takes another path through the zstd layer."""
    numbers = torch.arange(20_000) ** 2 * 2654435761 % 1000003
    if blocks:
        return {"long": torch.arange(1_200_000).remainder(3).to(torch.uint8), "step": 7}
    return {
        "bf16": (numbers % 256 + 0x3F00).to(torch.int16).view(torch.bfloat16),
        "fp32": ((numbers * 16411) % 2**24 + 0x3F000000).to(torch.int32).view(torch.float32),
        "noise": (numbers % 256).to(torch.uint8),
    }


def tuned(trained, frozen=1):
    model = nn.Sequential(nn.Linear(5, 3, bias=False).requires_grad_(False), nn.Linear(3, 1, bias=False))
    model[0].weight.copy_(torch.arange(15.0).view(3, 5) * frozen)
    nn.init.constant_(model[1].weight, trained)
    return model


if __name__ == "__main__":
    FOLDER.mkdir()
    for name, tensor in weights().items():
        sk.save(f"zstd+file://{FOLDER}/zstd/{name}", {name: tensor})
    sk.save(f"zstd+encrypt+file://{FOLDER}/encrypted", weights(blocks=True), options=KEY)
    for name in ("native", "dcp"):
        sk.save(f"{name}+file://{FOLDER}/trainable_{name}", {"model": sk.Trainable(tuned(7))})
    with sk.Checkpointer(FOLDER / "incremental", incremental=True, keep_last=1) as checkpointer:
        for step in range(3):
            checkpointer.save(step, {"model": tuned(step)})
