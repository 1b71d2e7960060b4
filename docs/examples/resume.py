"""Train with FSDP2, save, and resume on another number of ranks. demo.py and smollm2.py both use this."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import shardkeep as sk


def train(folder, build, loss_of, steps, save_at):
    """Run one rank of the job: resume from the checkpoint if there is one, or else start at step 0."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, blocks = build()
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*blocks, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=model.learning_rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    state = {"model": model, "optim": optimizer, "schedule": schedule, "step": 0}
    try:
        sk.load(folder / "checkpoint", state)
    except sk.CheckpointNotFoundError:
        if dist.get_rank() == 0:
            print("No checkpoint yet: starting at step 0.")

    losses = {}
    while state["step"] < steps:
        loss = loss_of(model, state["step"], dist.get_rank(), dist.get_world_size())
        # FSDP2 asks gloo for the mean of the ranks' gradients. In torch 2.7, gloo gives their sum.
        (loss / dist.get_world_size() if torch.__version__ < "2.8" else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        state["step"] += 1
        dist.all_reduce(loss := loss.detach())
        losses[state["step"]] = loss.item() / dist.get_world_size()
        if state["step"] == save_at:
            sk.save(folder / "checkpoint", state)

    if dist.get_rank() == 0:
        (folder / "losses.json").write_text(json.dumps(losses))
    dist.barrier()
    dist.destroy_process_group()


def launch(folder, ranks):
    print(f"Running on {ranks} ranks...", flush=True)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={ranks}", sys.argv[0], folder]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return json.loads((folder / "losses.json").read_text())


def main(build, loss_of, steps, save_at):
    """Train to the end on 4 ranks, saving at `save_at`. Resume that save on 2, and compare the losses."""
    if "RANK" in os.environ:
        train(Path(sys.argv[1]), build, loss_of, steps, save_at)
        return
    with tempfile.TemporaryDirectory() as folder:
        unbroken, resumed = launch(Path(folder), 4), launch(Path(folder), 2)
    print("\nstep   unbroken, 4 ranks   resumed, 2 ranks")
    for step, loss in unbroken.items():
        print(f"{step:>4}   {loss:17.6f}   " + (f"{resumed[step]:16.6f}" if step in resumed else ""))
    # Fewer ranks add up the same gradients in another order, so the last digits may differ.
    worst = max(abs(loss / unbroken[step] - 1) for step, loss in resumed.items())
    if len(resumed) != steps - save_at or worst > 1e-4:
        sys.exit(f"The resumed run went its own way: losses differ by up to {worst:.1e}.")
    print(f"\nThe resumed run follows the unbroken one: losses differ by at most {worst:.1e} of their size.")
