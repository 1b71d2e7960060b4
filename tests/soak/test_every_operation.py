"""A failure or a SIGKILL at every operation on storage. The quick run takes a seeded sample of them."""

import random

import pytest

import shardkeep as sk
from soak import aftermath
from soak.aftermath import IMPATIENT, ending_of, examine, examine_all, report, side_by_side, survey
from soak.jobs import KILLED
from soak.scenarios import SCENARIOS, rank
from soak.tripwire import AFTER, BEFORE, KILL, Tripwire, applies
from support.soak import LONG

ON_DISK = [name for name in SCENARIOS if name not in ("multipart", "async", "peer-prune")]
ON_S3 = ["save", "overwrite", "multipart", "hf-overwrite", "torch", "peer", "prune"]
BELOW_THE_STORE = ["save", "overwrite", "hf-overwrite", "torch", "prune"]
CASES = [
    *(("disk", "store", name) for name in ON_DISK),
    *(("disk", "system", name) for name in BELOW_THE_STORE),
    *(("s3", "request", name) for name in ON_S3),
]


def cases(*quick):
    chosen = [case for case in CASES if LONG or f"{case[1]}:{case[2]}" in quick]
    return pytest.mark.parametrize(("place", "level", "name"), chosen, indirect=["place"])


def size_for(level, name):
    """Two ranks, unless the operations of one are already many and slow."""
    return 2 if level == "store" or name == "peer" or (level, name) == ("request", "overwrite") else 1


def plan(launcher, place, level, name, effects, sample):
    """The undisturbed run, and each fault as (rank, effect, position, place)."""
    seen = launcher.run(size_for(level, name), survey, SCENARIOS[name], level, place.fresh(), place.fresh())
    faults = [
        (victim, effect, position, place.fresh())
        for victim, (*_, operations) in enumerate(seen)
        for position, operation in enumerate(operations)
        for effect in effects
        if applies(effect, operation)
    ]
    return seen[0][0], faults if LONG else random.Random(name).sample(faults, min(sample, len(faults)))


def fail_in_turn(scenario, level, faults):
    results = []
    for victim, effect, position, place in faults:
        scenario.prepare(place)
        with Tripwire(level, effect, position if rank() == victim else None).armed() as wire:
            ending = ending_of(scenario.act, place)
        aftermath.await_no_threads()
        assert place.server or not aftermath.open_files(place)
        try:
            results.append((wire.tripped, ending, examine(scenario, place)))
        except BaseException as error:
            error.add_note(f"After '{effect}' at {wire.seen[: position + 1]} on rank {victim}")
            raise
    return results


@cases("store:hf", "system:overwrite", "request:save")
def test_a_failure_anywhere_leaves_the_old_or_the_new(launcher, place, level, name):
    scenario, outcomes = SCENARIOS[name], []
    undisturbed, faults = plan(launcher, place, level, name, (BEFORE, AFTER), 2 if place.server else 5)
    batches = [faults[start : start + 20] for start in range(0, len(faults), 20)]
    results = side_by_side(
        lambda batch: zip(
            *launcher.run(size_for(level, name), fail_in_turn, scenario, level, batch), strict=True
        ),
        batches,
        at_once=2,
    )
    for fault, by_rank in zip(faults, (each for batch in results for each in batch), strict=True):
        tripped, endings, remains = zip(*by_rank, strict=True)
        operation, errors = tripped[fault[0]], [ending.error for ending in endings if ending.error]
        case = (fault, operation, endings, remains[0])
        assert all(isinstance(e, sk.BackendError) and "injected" in str(e) for e in errors), case
        assert len(errors) in (0, len(endings)) or name == "rank-local", case
        outcome = undisturbed.judge(scenario, remains, reported_done=not errors, case=case)
        # Only the reply that was lost had the upload's id.
        assert not remains[0].uploads or (fault[1], operation) == (AFTER, "create_multipart_upload"), case
        litter = undisturbed.require_tidy(scenario, remains[0], endings, case)
        if operation:
            outcomes.append(f"{outcome} with {'an error' if errors else 'no error'}{' and litter' * litter}")
    assert len(outcomes) >= len(faults) // 2
    report(f"fail {level}:{name}", outcomes)


def be_killed(scenario, level, victim, position, place):
    scenario.prepare(place)
    with Tripwire(level, KILL, position if rank() == victim else None).armed():
        return ending_of(scenario.act, place, IMPATIENT)


@cases("system:overwrite", "system:prune", "request:overwrite")
def test_a_kill_anywhere_leaves_the_old_or_the_new(launcher, place, level, name):
    scenario, size = SCENARIOS[name], size_for(level, name)
    undisturbed, faults = plan(launcher, place, level, name, [KILL], 5 if level == "system" else 2)
    endings = side_by_side(lambda f: launcher.run(size, be_killed, scenario, level, f[0], *f[2:]), faults)
    remains = zip(*launcher.run(size, examine_all, scenario, [fault[3] for fault in faults]), strict=True)
    outcomes = []
    for fault, ended, found in zip(faults, endings, remains, strict=True):
        done = scenario.call != "alone" and any(end != KILLED and not end.error for end in ended)
        outcome = undisturbed.judge(scenario, found, reported_done=done, case=(fault, ended))
        # On a busy machine, a save may time out before it gets to its kill.
        if KILLED in ended:
            outcomes.append(outcome)
    assert not LONG or len(outcomes) > 0.75 * len(faults)
    report(f"kill {level}:{name}", outcomes)
