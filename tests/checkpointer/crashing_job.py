"""A training script for torchrun. Its first launches are killed at random points.

Arguments: a folder, and the number of launches to kill.
"""

import os
import random
import signal
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist

import shardkeep as sk
from shardkeep.backend import hookimpl
from shardkeep.registry.plugins import registry
from support.models import Net, adamw, gathered, parallelize

STEPS = 40
folder, kills = Path(sys.argv[1]), int(sys.argv[2])
launch, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])


class Journal:
    @hookimpl
    def shardkeep_event(self, event):
        if event.rank == 0 and event.kind in ("committed", "restored"):
            with open(folder / "journal", "a") as journal:
                print(event.kind, event.step, file=journal)


def train(root, doomed):
    """A doomed launch is killed on one rank, some time after its restore begins or after a few steps."""
    chance = random.Random(launch)
    victim, after = chance.randrange(2), chance.randrange(6)
    killer = threading.Timer(chance.uniform(0, 0.03), os.kill, (os.getpid(), signal.SIGKILL))
    model = parallelize(Net(width=32), "fsdp2")
    optimizer = adamw(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 7, 0.9)
    torch.manual_seed(rank)
    losses = sk.PerRank([])
    state = {"model": model, "optim": optimizer, "sched": scheduler, "rng": sk.RNG(), "losses": losses}
    with sk.Checkpointer(root, keep_last=1) as ckpt:
        if doomed and rank == victim and after == 0:
            killer.start()
        start = ckpt.restore(state) or 0
        for step in range(start + 1, STEPS + 1):
            loss = model(torch.randn(4, 7)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            losses.value.append(loss.item())
            if root != folder / "unused":
                ckpt.save(step, state)
            if doomed and rank == victim and step == start + after:
                killer.start()
    if doomed:
        threading.Event().wait()
    return {"losses": losses.value, "lr": scheduler.get_last_lr(), **gathered(model, optimizer)}


# A forked worker has the agent's handler.
signal.signal(signal.SIGTERM, signal.SIG_DFL)
# Gloo's keys in torchrun's store outlive a launch, and would send a rank to a dead peer.
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)
dist.init_process_group("gloo", store=dist.PrefixStore(str(launch), store), rank=rank, world_size=2)
registry().register(Journal(), "journal")
resumed = train(folder / "run", doomed=launch < kills)
unbroken = train(folder / "unused", doomed=False)
torch.save({"resumed": resumed, "unbroken": unbroken, "launch": launch}, folder / f"result-{rank}.pt")
dist.destroy_process_group()
