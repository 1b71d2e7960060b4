"""What the manual's examples take for granted, and how they are kept inside a test's folder and servers."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import fsspec
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import shardkeep as sk

_ABSOLUTE = re.compile(r"""(?:(?<=["'\s=])|(?<=://))/(?=[a-z])""")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(1024, 128)
        self.layers = nn.ModuleList([nn.Linear(128, 128, bias=False)])
        self.head = nn.Linear(128, 1024)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.layers[0](self.embed(tokens)))


class Loader:
    def __init__(self):
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def names():
    """The variables that every page starts with."""
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.arange(4)).sum().backward()
    optimizer.step()
    return {
        "torch": torch,
        "dist": dist,
        "sk": sk,
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 10),
        "loader": Loader(),
        "state": {"model": model, "optim": optimizer, "step": 200},
        "address": "127.0.0.1",
        "port": 0,
    }


@dataclass(frozen=True)
class Stage:
    folder: Path
    buckets: dict
    """For each scheme, the location that stands for `bucket`."""
    endpoint: str
    """What stands for `http://minio:9000`."""

    def moved(self, text):
        text = _ABSOLUTE.sub(f"{self.folder}/", text).replace("http://minio:9000", self.endpoint)
        return re.sub(r"\b(s3|gs)://bucket\b", lambda found: self.buckets[found[1]], text)

    def furnish(self, text, given):
        """Make the checkpoints that a page reads without having written them."""
        model, optimizer = given["model"], given["optimizer"]
        if "/data/run/step-200" in text:
            with sk.Checkpointer(self.folder / "data/run") as checkpointer:
                checkpointer.save(100, given["state"] | {"step": 100}, {"loss": 2.31}, pin=True)
                optimizer.step()
                checkpointer.save(200, given["state"], {"loss": 2.05})
                checkpointer.save(300, given["state"])
            os.remove(self.folder / "data/run/step-300/shardkeep.json")
        if "shardkeep ls s3://bucket/run" in text:
            sk.save(f"{self.buckets['s3']}/run/step-100", given["state"])
        if "/models/fp8" in text:
            sk.save(f"hfq+file://{self.folder}/models/fp8", model)
        if "/full.pt" in text:
            (self.folder / "only/on/this/host").mkdir(parents=True)
            sk.save(f"torch+file://{self.folder}/only/on/this/host/full.pt", given["state"])
        if "gs://bucket/old-run" in text:
            weights, moments = get_state_dict(model, optimizer)
            old = self.folder / "old"
            dcp.save({"model": weights, "optim": moments, "sched": given["scheduler"]}, checkpoint_id=old)
            for file in old.iterdir():
                with fsspec.open(f"{self.buckets['gs']}/old-run/step-9/{file.name}", "wb") as copy:
                    copy.write(file.read_bytes())


def publish_models(hub, folder):
    for name, format in [("model", "hf"), ("model-FP8", "hfq")]:
        sk.save(f"{format}+file://{folder}/{name}", Model(), options={"dtype": "bfloat16"})
        (folder / name / "tokenizer.json").write_text("{}")
        hub.publish(f"org/{name}", folder / name)
