"""The simulation notices when a safeguard is taken out of the product."""

from unittest import mock

import pytest

from shardkeep.checkpointer import history, retention, step_removal
from shardkeep.checkpointer.pruning import Pruner
from shardkeep.coordinator.launch import Launch
from shardkeep.coordinator.rounds import GroupOperation
from shardkeep.operations import convert
from shardkeep.operations.fence import Fence
from shardkeep_backends.formats.native import commit, incremental, writer
from simulation import invariants as broken
from simulation import world
from simulation.plans import JobPlan, Plan, Trigger, draw_plan
from simulation.runner import run

_expired = retention.Retention.expired


def join_without_acknowledgement(launch, *_):
    launch._sign_in(replacing=b"")
    launch.name = launch.name or launch._candidate.name
    return True


def expire_damaged_steps_too(rules, steps):
    return [*_expired(rules, steps), *(step for step in steps if step.status == "damaged")]


def supersede_by_length_of_history(timeline, step):
    return any(back.base < step.number for back in timeline.rollbacks[len(step.notes.rollbacks) :])


def job(*actions, fault=None, late=None):
    triggers = [Trigger(*fault)] if fault else []
    return JobPlan([*actions], triggers, False, False, late, True, False, False)


# Random plans need thousands of histories to reach some races. These plans fix the jobs and the fault, and
# leave the timing and the order of events to the seed.


def restart_before_a_rank_has_joined(random):
    killed = job("overwrite", fault=("crash job", "kv", random.randrange(40)), late=(1, 0, 6.0))
    return Plan("overwrite", 2, jobs=[killed, job("overwrite", late=(0, 0, 0.5))])


def frozen_while_saving_a_step_again(_):
    frozen = job("restore", "save again", fault=("replace job", "commit", 0))
    return Plan(
        "steps", 1, {"keep_last": 1}, jobs=[job("restore", "save"), frozen, job("restore", "save again")]
    )


def frozen_at_the_last_commit(_):
    frozen = job("restore", "save", "save", fault=("freeze job", "commit", 1))
    return Plan("steps", 1, {"keep_last": 1}, jobs=[frozen])


def plain_save_after_a_rollback(_):
    rolled_back = job("restore", "save", "save", "rollback", "save", "plain save")
    return Plan("steps", 1, {"keep_last": 2}, jobs=[rolled_back])


def five_incremental_saves(_):
    return Plan("steps", 1, {"keep_last": 1}, incremental=True, jobs=[job("restore", *["save"] * 4, "pin")])


def a_sidecar_pins_the_oldest_step(random):
    training = job("restore", *["save"] * 4, fault=("sidecar", "commit", random.randrange(1, 3)))
    return Plan("steps", 1, {"keep_last": 1}, sidecars=("pin",), jobs=[training])


def without(target, name, replacement, *invariants, plan=draw_plan):
    return pytest.param((target, name, replacement), set(invariants), plan, id=name)


LOST = broken.NEWEST, broken.FENCED
CASES = [
    # The identity of calls and launches.
    without(GroupOperation, "_calls_behind", lambda *_: 1, broken.UNMIXED),
    without(
        *(Launch, "_try_to_join", join_without_acknowledgement, broken.UNMIXED, broken.SAVES_AGAIN),
        plan=restart_before_a_rank_has_joined,
    ),
    # Fencing.
    without(Fence, "check", lambda *_: None, *LOST),
    without(commit, "_best_copy", lambda *_: None, *LOST, plan=frozen_while_saving_a_step_again),
    without(writer, "missing_object", lambda *_: None, *LOST, plan=frozen_at_the_last_commit),
    # Retention.
    without(
        *(history.Timeline, "supersedes", supersede_by_length_of_history, broken.PLAIN),
        plan=plain_save_after_a_rollback,
    ),
    without(retention.Retention, "expired", expire_damaged_steps_too, broken.DAMAGED),
    without(retention, "unranked", lambda *_: [], broken.BEST),
    without(convert, "_metrics_and_pin", lambda *_: {}, broken.COPIED),
    without(step_removal, "_close_marks", lambda *_: [], broken.PINNED, plan=a_sidecar_pins_the_oldest_step),
    # Incremental saves.
    without(incremental._Planner, "_digest", lambda *_: "0", broken.REUSED, plan=five_incremental_saves),
    # A full disk.
    without(Pruner, "make_room", lambda *_: None, broken.SAVES_AGAIN),
]


@pytest.mark.slow
@pytest.mark.parametrize(("patch", "invariants", "plan"), CASES)
def test_a_history_breaks_an_invariant_without(patch, invariants, plan):
    with mock.patch.object(world, "draw_plan", plan):
        summary = run(range(600), mock.patch.object(*patch), until=invariants)
        found = invariants & summary.seeds.keys()
        assert found, summary.describe()
        with_safeguard = run(summary.seeds[min(found)])
    assert not with_safeguard.seeds, with_safeguard.describe()
    print(f"without {patch[1]}: {found} after {summary.histories} histories")
