"""Lose a node, and resume with no shared storage: `python docs/examples/node_loss.py`.

Three ranks simulate three nodes, each with a folder as its disk. In a real job every node uses the same
local path, such as peer+file:///nvme/run, and needs no `node` option.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import shardkeep as sk


def train(disks, nodes):
    dist.init_process_group("gloo")
    node = nodes[dist.get_rank()]
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 96), torch.nn.ReLU(), torch.nn.Linear(96, 32))
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (len(nodes),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    state = {"model": model, "optim": optimizer}

    root = f"peer+file://{disks / node}"
    with sk.Checkpointer(root, every_steps=4, keep_last=1, options={"node": node}) as ckpt:
        start = ckpt.restore(state) or 0
        for step in range(start + 1, 8):
            batch = torch.randn(16, 32, generator=torch.Generator().manual_seed(step))
            loss = (model(batch) - batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            ckpt.save(step, state)
            if dist.get_rank() == 0:
                print(f"  step {step}: loss {loss.item():.8f}", flush=True)
    dist.destroy_process_group()


def run_job(disks, *nodes):
    print(f"A job on {', '.join(nodes)}:", flush=True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={len(nodes)}"]
    local = ["--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run([*torchrun, *local, __file__, disks, *nodes], check=True, env=environment)
    for node in nodes:
        writers = sorted({int(path.name[:5]) for path in (disks / node).rglob("*.safetensors")})
        print(f"  {node} holds the shards of ranks {writers}")


def main():
    with tempfile.TemporaryDirectory() as folder:
        disks = Path(folder)
        run_job(disks, "ash", "birch", "cedar")
        shutil.rmtree(disks / "birch")
        print("\nbirch is lost, with its disk. An empty node, dogwood, takes its place.\n")
        run_job(disks, "ash", "dogwood", "cedar")


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2:]) if "RANK" in os.environ else main()
