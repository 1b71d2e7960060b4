"""The simulation notices when a safeguard is taken out of the product."""

from unittest import mock

import pytest

from shardkeep.checkpointer import history, retention
from shardkeep.checkpointer.pruning import Pruner
from shardkeep.coordinator.launch import Launch
from shardkeep.coordinator.rounds import GroupOperation
from shardkeep.operations import convert
from shardkeep.operations.fence import Fence
from shardkeep_backends.formats.native import commit, writer
from simulation import invariants as broken
from simulation.runner import run
from support import soak

_expired = retention.Retention.expired


def join_without_acknowledgement(launch, *_):
    launch._sign_in(replacing=b"")
    launch.name = launch.name or launch._candidate.name
    return True


def expire_damaged_steps_too(rules, steps):
    return [*_expired(rules, steps), *(step for step in steps if step.status == "damaged")]


def supersede_by_length_of_history(timeline, step):
    return any(back.base < step.number for back in timeline.rollbacks[len(step.notes.rollbacks) :])


def without(target, name, replacement, *invariants, quick=False):
    """A quick case is one that an early seed finds. The others run only in `make soak`."""
    case = pytest.param((target, name, replacement), set(invariants), id=name)
    return case if quick or soak.LONG else None


LOST = broken.NEWEST, broken.FENCED
CASES = [
    # The identity of calls and launches.
    without(GroupOperation, "_calls_behind", lambda *_: 1, broken.UNMIXED, quick=True),
    without(Launch, "_try_to_join", join_without_acknowledgement, broken.UNMIXED, broken.SAVES_AGAIN),
    # Fencing.
    without(Fence, "check", lambda *_: None, *LOST, quick=True),
    without(commit, "_best_copy", lambda *_: None, *LOST),
    without(writer, "missing_object", lambda *_: None, *LOST),
    # Retention.
    without(history.Timeline, "supersedes", supersede_by_length_of_history, broken.PLAIN),
    without(retention.Retention, "expired", expire_damaged_steps_too, broken.DAMAGED, quick=True),
    without(retention, "unranked", lambda *_: [], broken.BEST, quick=True),
    without(convert, "_COPIED_NOTES", (), broken.COPIED, quick=True),
    # A full disk.
    without(Pruner, "make_room", lambda *_: None, broken.SAVES_AGAIN, quick=True),
]


@pytest.mark.timeout(soak.count(300, 3600))
@pytest.mark.parametrize(("patch", "invariants"), [case for case in CASES if case])
def test_a_history_breaks_an_invariant_without(patch, invariants):
    summary = run(range(20_000), mock.patch.object(*patch), until=invariants)
    assert invariants & summary.seeds.keys(), summary.describe()
    print(f"without {patch[1]}: {invariants & summary.seeds.keys()} after {summary.histories} histories")
