"""A failure or a SIGKILL at every operation on storage. The quick run takes a seeded sample of them."""

import random
from dataclasses import replace

import pytest

import shardkeep as sk
from soak import aftermath
from soak.aftermath import IMPATIENT, ending_of, examine, examine_all, report, side_by_side, survey
from soak.jobs import KILLED
from soak.scenarios import NEW, PATIENT, SCENARIOS, rank
from soak.tripwire import AFTER, BEFORE, KILL, Tripwire, applies
from support.proxy import FOREVER, Proxy
from support.soak import LONG

ON_DISK = [name for name in SCENARIOS if name not in ("multipart", "async", "peer-prune", "peer-incremental")]
ON_S3 = ["save", "overwrite", "multipart", "hf-overwrite", "torch", "peer", "prune", "incremental"]
BELOW_THE_STORE = ["save", "overwrite", "hf-overwrite", "torch", "prune", "incremental"]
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


def be_killed(scenario, level, victim, position, place, timeout):
    scenario.prepare(place)
    with Tripwire(level, KILL, position if rank() == victim else None).armed():
        return ending_of(scenario.act, place, timeout)


def run_to_kill(launcher, size, scenario, level, fault, spare):
    """Each trial at one fault, as (fault, endings). A repetition takes a fresh place within `spare`.

    A save that times out before its kill is repeated with twice the timeout. The timeout that ends the
    survivors' wait also limits each request, and a busy server can take longer than that.
    """
    victim, effect, position, place = fault
    # A single rank leaves no survivor. A short timeout would only repeat slow requests, which moves the kill.
    timeout, trials = IMPATIENT if size > 1 else PATIENT, []
    while True:
        endings = launcher.run(size, be_killed, scenario, level, victim, position, place, timeout)
        trials.append(((victim, effect, position, place), endings))
        # A timeout after the commit is only a warning.
        if KILLED in endings or timeout >= PATIENT or not any(end.error or end.warnings for end in endings):
            return trials
        timeout, place = 2 * timeout, spare.fresh()


@cases("system:overwrite", "system:prune", "system:incremental", "request:overwrite")
def test_a_kill_anywhere_leaves_the_old_or_the_new(launcher, place, level, name):
    scenario, size = SCENARIOS[name], size_for(level, name)
    undisturbed, faults = plan(launcher, place, level, name, [KILL], 5 if level == "system" else 2)
    by_fault = side_by_side(lambda fault: run_to_kill(launcher, size, scenario, level, fault, place), faults)
    trials = [trial for each in by_fault for trial in each]
    places = [fault[3] for fault, _ in trials]
    remains = zip(*launcher.run(size, examine_all, scenario, places), strict=True)
    outcomes = []
    for (fault, ended), found in zip(trials, remains, strict=True):
        done = scenario.call != "alone" and any(end != KILLED and not end.error for end in ended)
        outcome = undisturbed.judge(scenario, found, reported_done=done, case=(fault, ended))
        if KILLED in ended:
            outcomes.append(outcome)
    missed = [(fault[:3], ended) for *_, (fault, ended) in by_fault if KILLED not in ended]
    assert not LONG or len(outcomes) > 0.75 * len(faults), missed
    report(f"kill {level}:{name}", outcomes)


def kill_through(proxy, launcher, place, size):
    """The trials of a first save that `proxy` serves, and whose kill is due at rank 0's last request."""
    scenario = SCENARIOS["save"]
    [(*_, requests), *_] = launcher.run(size, survey, scenario, "request", place.fresh(), place.fresh())
    behind = replace(place, server=place.server.at(proxy.endpoint))
    fault = (0, KILL, len(requests) - 1, behind / "first-trial")
    return run_to_kill(launcher, size, scenario, "request", fault, behind)


def test_a_save_that_times_out_before_its_kill_is_repeated(launcher, bucket):
    with Proxy(bucket.server.endpoint) as proxy:
        proxy.inject("stall", "first-trial", times=FOREVER)
        endings = [ended for _, ended in kill_through(proxy, launcher, bucket.fresh(), 2)]
    assert all(end != KILLED and end.error for end in endings[0])
    assert endings[-1][0] == KILLED


def test_slow_requests_do_not_move_the_kill_of_a_single_rank(launcher, bucket):
    with Proxy(bucket.server.endpoint, latency=IMPATIENT / 2) as proxy:
        [(fault, endings)] = kill_through(proxy, launcher, bucket.fresh(), 1)
    assert endings == [KILLED]
    # The last request follows the commit.
    assert launcher.run(1, SCENARIOS["save"].found, replace(fault[3], server=bucket.server)) == [NEW]
