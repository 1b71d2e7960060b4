"""`transfer` beside raw gloo, torch's `PGTransport`, and gathering whole tensors to broadcast them."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.checkpoint._pg_transport import PGTransport
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

import shardkeep as sk
from benchmarks.harness import SHAPES, on_ranks, race, random_state, report

UNVERIFIED = "shardkeep, verify off"


def ours(state, senders, receivers):
    return {
        UNVERIFIED: lambda: sk.transfer(
            state, senders=senders, receivers=receivers, options={"verify": False}
        ),
        "shardkeep": lambda: sk.transfer(state, senders=senders, receivers=receivers),
    }


def one_to_one(rank, shapes):
    state = random_state(shapes)
    theirs = PGTransport(dist.group.WORLD, timedelta(minutes=5), torch.device("cpu"), lambda: state)

    def at_once():
        for work in [(dist.irecv if rank else dist.isend)(tensor, 1 - rank) for tensor in state.values()]:
            work.wait()

    def in_turn():
        for tensor in state.values():
            (dist.recv if rank else dist.send)(tensor, 1 - rank)

    def transport():
        theirs.recv_checkpoint(0) if rank else theirs.send_checkpoint([1], state)

    others = {"PGTransport, in place": transport, "raw gloo, at once": at_once, "raw gloo, in turn": in_turn}
    return race(ours(state, [0], [1]) | others)


def resharded(rank, shapes, receivers):
    """Two senders hold rows. One receiver holds whole tensors, or two hold columns."""
    sides = [DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", receivers)]
    audience, is_receiver = dist.new_group([0, *receivers]), rank in receivers
    state = random_state(shapes)
    if not is_receiver or len(receivers) > 1:
        state = {
            name: distribute_tensor(
                t, sides[is_receiver], [Shard(is_receiver * (t.ndim - 1))], src_data_rank=None
            )
            for name, t in state.items()
        }
    buffer = torch.zeros(max(tensor.numel() for tensor in state.values()), dtype=torch.bfloat16)

    def gather_and_broadcast():
        for tensor in state.values():
            if not is_receiver:
                whole = tensor.full_tensor()
            else:
                whole = buffer[: tensor.numel()].view(tensor.shape) if len(receivers) > 1 else tensor
            if rank != 1:
                dist.broadcast(whole, 0, audience)
            if is_receiver and len(receivers) > 1:
                tensor.to_local().copy_(whole.chunk(2, -1)[rank - 2])

    return race(ours(state, [0, 1], receivers) | {"gather and broadcast": gather_and_broadcast})


def main():
    for name, shapes in SHAPES.items():
        seconds = on_ranks(2, one_to_one, shapes)
        report(f"One rank to another, {name}", seconds, {"raw gloo": 0.8, "PGTransport": 1}, UNVERIFIED)
        for receivers, layout in (([2], "whole tensors on one"), ([2, 3], "columns on two")):
            seconds = on_ranks(2 + len(receivers), resharded, shapes, receivers)
            report(f"Rows on two ranks to {layout}, {name}", seconds, {"gather": 2})
