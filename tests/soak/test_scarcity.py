"""A full disk, a read-only folder and too few file descriptors, as the kernel gives them."""

import os
import resource
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import shardkeep as sk
from soak import aftermath
from soak.aftermath import ending_of, examine, report, run_undisturbed
from soak.places import Place
from soak.scenarios import NEW, OLD, SCENARIOS, barrier, rank
from support.soak import LONG, count

NAMES = ["save", "overwrite", "async", "hf", "hf-overwrite", "dcp", "torch", "peer", "prune"]
PAGE = 4096
NOBODY = 65534


def scenarios(*quick):
    return pytest.mark.parametrize("name", NAMES if LONG else quick)


def suffer(scenario, place, hardship, amounts):
    """On every rank: the scenario under `hardship(place, amount)`, for each amount."""
    undisturbed, _ = run_undisturbed(scenario, place / "undisturbed")
    results = []
    for amount in amounts:
        here = place / str(amount)
        scenario.prepare(here)
        with hardship(here, amount):
            ending = ending_of(scenario.act, here)
            aftermath.await_no_threads()
        assert not aftermath.open_files(here)
        results.append((amount, ending, examine(scenario, here)))
        barrier()
        if rank() == 0 and not place.server:
            shutil.rmtree(here.folder)
    return undisturbed, results


def judge(title, scenario, by_rank, *causes):
    undisturbed, outcomes = by_rank[0][0], []
    for trial in zip(*(results for _, results in by_rank), strict=True):
        amounts, endings, remains = zip(*trial, strict=True)
        case = (amounts[0], endings, remains[0])
        errors = [str(ending.error) for ending in endings if ending.error]
        assert all(any(cause in error for cause in causes) for error in errors), case
        outcome = undisturbed.judge(scenario, remains, reported_done=not errors, case=case)
        litter = undisturbed.require_tidy(scenario, remains[0], endings, case)
        assert not remains[0].uploads, case
        outcomes.append(f"{outcome} with {'an error' if errors else 'no error'}{' and litter' * litter}")
    report(title, outcomes)
    return outcomes


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 8 MiB, or None without the right to mount one."""
    command = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path]
    if not shutil.which("mount") or subprocess.run(command, capture_output=True).returncode:
        yield None
        return
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@contextmanager
def free_pages(place, pages):
    ballast = place.folder.with_name("ballast")
    barrier()
    if rank() == 0:
        ballast.write_bytes(bytes(shutil.disk_usage(ballast.parent).free - pages * PAGE))
    barrier()
    yield
    barrier()
    if rank() == 0:
        ballast.unlink()


@contextmanager
def limit(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@scenarios("overwrite")
def test_a_full_disk(launcher, small_disk, tmp_path, name):
    # The data take 98 pages, and twice that with a copy. Just above, it is the commit that does not fit.
    data = 98 * (2 if name == "peer" else 1)
    amounts = [0, data // 2, *range(data - count(0, 2), data + count(4, 12)), 4 * data]
    hardship = free_pages if small_disk else lambda place, pages: limit(resource.RLIMIT_FSIZE, pages * PAGE)
    by_rank = launcher.run(2, suffer, SCENARIOS[name], Place.at(tmp_path), hardship, amounts)
    title = f"{'full disk' if small_disk else 'file size limit'} {name}"
    outcomes = judge(title, SCENARIOS[name], by_rank, "Free some space", "ulimit -f")
    assert "an error" in outcomes[0] or name == "hf-overwrite"
    assert outcomes[-1] == "new with no error"


@contextmanager
def spare_descriptors(place, spare):
    hoard = []
    with limit(resource.RLIMIT_NOFILE, max(map(int, os.listdir("/proc/self/fd"))) + 64):
        with suppress(OSError):
            while True:
                hoard.append(os.open(os.devnull, os.O_RDONLY))
        for descriptor in hoard[:spare]:
            os.close(descriptor)
        yield
    for descriptor in hoard[spare:]:
        os.close(descriptor)


@scenarios("overwrite")
def test_too_few_descriptors_for_a_save(launcher, tmp_path, name):
    amounts = [*range(count(3, 8)), 32]
    by_rank = launcher.run(2, suffer, SCENARIOS[name], Place.at(tmp_path), spare_descriptors, amounts)
    outcomes = judge(f"descriptors {name}", SCENARIOS[name], by_rank, "Too many open files")
    assert "an error" in outcomes[0] and outcomes[-1] == "new with no error"


@scenarios("prune", "torch")
def test_too_few_descriptors_for_a_load_are_not_called_damage_or_absence(launcher, place, name):
    def body(scenario):
        scenario.prepare(place)
        scenario.act(place)
        outcomes = []
        for spare in [*range(count(3, 8)), 32]:
            try:
                with spare_descriptors(place, spare):
                    outcomes.append(ending_of(lambda: outcomes.append(scenario.found(place))).error)
            finally:
                aftermath.await_no_threads()
        return outcomes

    for outcomes in launcher.run(2, body, SCENARIOS[name]):
        errors = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
        assert errors and outcomes[-2:] == [NEW, None]
        assert all("Too many open files" in str(error) for error in errors), errors
        assert all(isinstance(error, sk.BackendError | sk.CoordinationError) for error in errors), errors
        assert len(outcomes) - len(errors) == 2 * outcomes.count(NEW)


@contextmanager
def read_only(place, _=None):
    """Root may write anywhere, so it becomes another user for the while."""
    barrier()
    place.folder.mkdir(exist_ok=True)
    folders = [path for path in [place.folder, *place.folder.rglob("*")] if path.is_dir()]
    for folder in folders:
        folder.chmod(0o555)
    user = os.geteuid()
    barrier()
    os.seteuid(user or NOBODY)
    yield
    os.seteuid(user)
    barrier()
    for folder in folders:
        folder.chmod(0o755)


@scenarios("overwrite")
def test_a_read_only_folder_refuses_a_save_and_still_loads(launcher, name):
    def body(scenario, place):
        os.umask(0o022)
        scenario.prepare(place / "loaded")
        with read_only(place / "loaded"):
            assert scenario.found(place / "loaded") == (OLD if scenario.replaces else None)
        return suffer(scenario, place, read_only, [0])

    # Unlike pytest's, this folder can be entered by another user.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        by_rank = launcher.run(2, body, SCENARIOS[name], Place.at(folder))
    outcomes = judge(f"read-only {name}", SCENARIOS[name], by_rank, "Check the folder's permissions")
    assert outcomes == [f"{'old' if SCENARIOS[name].replaces else 'none'} with an error"]
