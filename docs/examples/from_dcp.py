"""Migrate a job from torch.distributed.checkpoint (DCP) to Shardkeep in three steps.

torchrun --standalone --nproc-per-node 2 docs/examples/from_dcp.py /tmp/from-dcp
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep as sk
from shardkeep.dcp import StorageReader, StorageWriter


def build():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def train(model, optimizer):
    """Train for three steps and return the last loss, which also depends on the optimizer's state."""
    for _ in range(3):
        loss = (model(torch.ones(4, 8)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item()


def dcp_state(model, optimizer):
    weights, optimizer_state = get_state_dict(model, optimizer)
    return {"model": weights, "optim": optimizer_state}


def dcp_resume(reader):
    model, optimizer = build()
    state = dcp_state(model, optimizer)
    dcp.load(state, storage_reader=reader)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optim"])
    return model, optimizer


def main(root):
    model, optimizer = build()
    train(model, optimizer)
    dcp.save(dcp_state(model, optimizer), storage_writer=dcp.FileSystemWriter(root / "old"))
    losses = {"never stopped": train(model, optimizer)}

    # 1. Swap DCP's storage reader and writer. Shardkeep reads the DCP folder, and writes its native format.
    resumed = dcp_resume(StorageReader(root / "old"))
    dcp.save(dcp_state(*resumed), storage_writer=StorageWriter(root / "new"))
    losses["one argument changed"] = train(*dcp_resume(StorageReader(root / "new")))

    # 2. Drop get_state_dict: sk.load takes the model and optimizer themselves, and reads either folder.
    model, optimizer = build()
    state = {"model": model, "optim": optimizer}
    sk.load(root / "old", state)

    # 3. To return to stock DCP, save in the dcp format.
    sk.save(f"dcp+file://{root}/back", state, overwrite=True)
    losses["shardkeep.load"] = train(model, optimizer)
    losses["back on stock DCP"] = train(*dcp_resume(dcp.FileSystemReader(root / "back")))

    if dist.get_rank() == 0:
        for route, loss in losses.items():
            print(f"{route}: loss {loss!r}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(Path(sys.argv[1]).absolute())
    dist.destroy_process_group()
