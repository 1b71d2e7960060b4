"""`Run.copy_to`."""

import pytest

import shardkeep as sk
from support.faults import faulty
from support.steps import contents, corrupt, fill, folders, resume, state_at


def described(root, options=None):
    return [(info.step, info.metrics, info.pinned) for info in sk.Run(root, options=options).steps()]


def roll_back(root, base, steps, **keywords):
    with sk.Checkpointer(root, **keywords) as ckpt:
        ckpt.restore(state_at(0), base)
        for step in steps:
            ckpt.save(step, state_at(step, run=1))


@pytest.fixture
def run(tmp_path):
    with sk.Checkpointer(tmp_path / "run") as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, state_at(step), {"loss": step}, pin=step == 1)
    return sk.Run(tmp_path / "run")


def test_a_run_goes_to_a_bucket_and_back(run, tmp_path, remote):
    run.annotate(2, {"val": 0.5})
    uri = remote.uri()
    assert run.copy_to(uri, options=remote.options) == [1, 2, 3]
    run.annotate(2, pin=True)
    fill(tmp_path / "run", [4])
    assert run.copy_to(uri, options=remote.options) == [4]
    assert described(uri, remote.options) == described(tmp_path / "run")
    sk.Run(uri, options=remote.options).copy_to(tmp_path / "back")
    assert resume(tmp_path / "back") == (4, 0)
    fill(tmp_path / "back", [5], keep_last=1)
    assert folders(tmp_path / "back") == [1, 2, 5]


def test_an_interrupted_copy_resumes(run, tmp_path):
    def fail(operation, key):
        if operation == "done" and key.endswith(".safetensors") and folders(tmp_path / "copy") == [2, 3]:
            raise sk.BackendError("The link is down.")

    with faulty(fail), pytest.raises(sk.BackendError):
        run.copy_to(f"faulty://{tmp_path}/copy")
    assert resume(tmp_path / "copy") == (3, 0)
    assert run.copy_to(tmp_path / "copy") == [1, 2]
    assert run.copy_to(tmp_path / "copy") == []
    next((tmp_path / "copy/step-2").rglob("*.safetensors")).unlink()
    assert run.copy_to(tmp_path / "copy") == [2]
    assert described(tmp_path / "copy") == described(tmp_path / "run")


@pytest.mark.parametrize("mirror", [False, True])
def test_a_rollback_reaches_the_copy(run, tmp_path, mirror):
    sk.save(tmp_path / "run/step-4", state_at(4))
    run.copy_to(tmp_path / "copy")
    roll_back(tmp_path / "run", 1, [2])
    assert run.copy_to(tmp_path / "copy", mirror=mirror) == [2]
    assert resume(tmp_path / "copy") == (2, 1)
    assert folders(tmp_path / "copy") == ([1, 2] if mirror else [1, 2, 3, 4])


def test_a_mirror_deletes_only_its_own_old_copies(run, tmp_path):
    run.copy_to(copy := tmp_path / "copy")
    sk.save(copy / "step-0", state_at(0))
    sk.Run(copy).annotate(2, pin=True)
    fill(tmp_path / "run", [4], keep_last=1)
    run.copy_to(copy, mirror=True)
    assert folders(copy) == [0, 1, 2, 4]
    # The source has lost its newest step, so the mirror has the only copy.
    sk.delete(tmp_path / "run/step-4")
    run.copy_to(copy, mirror=True)
    assert folders(copy) == [0, 1, 2, 4]
    with pytest.raises(sk.CheckpointNotFoundError, match="no steps"):
        sk.Run(tmp_path / "unmounted").copy_to(copy, mirror=True)


def test_another_run_is_not_replaced(run, tmp_path):
    fill(tmp_path / "other", [2], run=7)
    before = contents(tmp_path / "other")
    with pytest.raises(sk.CheckpointExistsError, match="no copy from"):
        run.copy_to(tmp_path / "other")
    assert contents(tmp_path / "other") == before
    with pytest.raises(sk.CheckpointError, match="onto itself"):
        run.copy_to(tmp_path / "run")


@pytest.mark.parametrize("part", ["data", "manifest"])
def test_damage_is_named_and_the_other_steps_are_copied(run, tmp_path, part):
    corrupt(tmp_path / "run", 2, part)
    with pytest.raises(sk.CorruptCheckpointError, match="Step 2"):
        run.copy_to(tmp_path / "copy")
    assert [step for step, *_ in described(tmp_path / "copy")] == [1, 3]


def test_a_step_that_is_pruned_meanwhile_is_left_out(run, tmp_path):
    def train(operation, key):
        if operation == "done" and folders(tmp_path / "run") == [1, 2, 3]:
            fill(tmp_path / "run", [4], keep_last=2)

    with faulty(train):
        assert run.copy_to(f"faulty://{tmp_path}/copy") == [1, 3, 4]


def test_steps_of_other_formats_are_converted(run, tmp_path):
    sk.save(f"torch+file://{tmp_path}/other.pt", state_at(4))
    sk.convert(tmp_path / "other.pt", f"dcp+file://{tmp_path}/run/step-4")
    assert run.copy_to(tmp_path / "copy") == [1, 2, 3, 4] and run.copy_to(tmp_path / "copy") == []
    assert resume(tmp_path / "copy") == (4, 0)
