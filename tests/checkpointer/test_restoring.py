"""Which step a Checkpointer resumes from, and rollbacks."""

import shutil

import pytest
import torch

import shardkeep as sk
from support import gated
from support.models import Net, adamw, assert_same, train
from support.servers import free_port
from support.steps import contents, corrupt, fill, folders, resume, state_at


@pytest.mark.parametrize("damage", ["data", "manifest", "missing object"])
def test_a_corrupt_step_is_reported_and_the_one_before_is_restored(gate, caplog, damage):
    root = gate.folder / "run"
    fill(root, [1, 2, 3])
    if damage == "missing object":
        next((root / "step-3").rglob("*.safetensors")).unlink()
    else:
        corrupt(root, 3, damage)
    before = contents(root)
    assert resume(root) == (2, 0)
    assert [(e.kind, e.step) for e in gated.events[-2:]] == [("failed", 3), ("restored", 2)]
    assert any(r.levelname == "ERROR" and "step-3" in r.message for r in caplog.records)
    assert contents(root) == before


def test_nothing_of_a_failed_attempt_stays_in_what_the_earlier_step_lacks(tmp_path):
    def build(seed, steps):
        model = Net(seed)
        model.extra = torch.nn.Parameter(torch.randn(500))
        optimizer = adamw(model)
        for _ in range(steps):
            model.extra.grad = torch.randn(500)
            train(model, optimizer, 1)
        return {"model": model, "optim": optimizer, "history": [torch.ones(1)] * steps}

    plain = Net(1)
    with sk.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"model": plain, "optim": adamw(plain), "last": torch.zeros(999)})
        ckpt.save(2, build(2, 2) | {"last": torch.ones(3 << 20)[:999]})
    corrupt(tmp_path, 2)
    state, expected = build(3, 1), build(3, 1)
    for live in (state, expected):
        live.pop("history")
        live["last"] = torch.full((999,), 5.0)
    with sk.Checkpointer(tmp_path) as ckpt:
        assert ckpt.restore(state, allow_missing=iter(["model.extra"])) == 1
    assert_same(state["model"].state_dict(), {"extra": expected["model"].extra.data, **plain.state_dict()})
    assert_same(*(live["optim"].state[live["model"].extra] for live in (state, expected)))
    assert not state["last"].any()


def test_every_step_corrupt_is_an_error(tmp_path):
    fill(tmp_path, [1, 2])
    corrupt(tmp_path, 1, "manifest")
    corrupt(tmp_path, 2)
    with sk.Checkpointer(tmp_path) as ckpt:
        with pytest.raises(sk.CorruptCheckpointError, match=r"(?s)No step in.*undefined.*step-2.*step-1"):
            ckpt.restore(state_at(0))
        with pytest.raises(sk.CheckpointExistsError):
            ckpt.save(1, state_at(1))


def test_an_unreachable_store_is_an_error(s3):
    options = s3.at(f"http://127.0.0.1:{free_port()}").options
    with sk.Checkpointer(s3.uri(), options=options, timeout=1) as ckpt, pytest.raises(sk.BackendError):
        ckpt.restore(state_at(0))


@pytest.mark.parametrize(("verb", "text"), [("list", ""), ("list", "step-2"), ("read", "step-2/shardkeep-")])
def test_a_failure_of_the_store_is_never_taken_for_damage(gate, verb, text):
    fill(gate.uri("run"), [1, 2])
    with gate.failing(verb, text), pytest.raises(sk.BackendError):
        resume(gate.uri("run"))


def test_a_state_that_does_not_fit_is_an_error_and_not_a_reason_to_go_back(tmp_path):
    with sk.Checkpointer(tmp_path) as ckpt:
        ckpt.save(1, {"w": torch.ones(2)})
        ckpt.save(2, {"w": torch.ones(300)})
        with pytest.raises(sk.StateMismatchError):
            ckpt.restore({"w": torch.zeros(2)})
        corrupt(tmp_path, 2)
        with pytest.raises(sk.StateMismatchError, match="state is undefined"):
            ckpt.restore({"w": torch.zeros(300)})


def test_a_named_step_is_that_one_or_an_error(tmp_path):
    fill(tmp_path, [1, 2, 3])
    corrupt(tmp_path, 3)
    state = {"weight": torch.zeros(300)}
    with sk.Checkpointer(tmp_path) as ckpt:
        assert ckpt.restore(state, 1, rename={"w": "weight"}) == 1 and state["weight"][0] == 1
        with pytest.raises(sk.CorruptCheckpointError, match="No copy of step 3"):
            ckpt.restore(state_at(0), 3)
        with pytest.raises(sk.CheckpointNotFoundError, match="The steps are: 1, 2, 3"):
            ckpt.restore(state_at(0), 7)


def test_unfinished_saves_and_foreign_folders_are_no_checkpoints(tmp_path, caplog):
    fill(tmp_path, [5])
    for name in ("step-100.backup", "old-step-9"):
        shutil.copytree(tmp_path / "step-5", tmp_path / name)
    (tmp_path / "step-5" / "shardkeep.json").unlink()
    assert sk.Checkpointer(tmp_path).restore(state_at(0)) is None
    assert "only unfinished saves of steps [5]" in caplog.text


def test_a_step_in_another_format_is_restored_and_never_deleted(tmp_path):
    sk.save(f"hf+file://{tmp_path}/step-4", {"w": torch.full((3,), 4.0)})
    state = {"w": torch.zeros(3)}
    with sk.Checkpointer(tmp_path, keep_last=1) as ckpt:
        assert ckpt.restore(state) == 4 and state["w"][0] == 4
        ckpt.save(5, state)
    assert ckpt.steps() == [4, 5]


def test_a_reader_follows_a_trainer_that_prunes_under_it(tmp_path):
    class Slow:
        def state_dict(self):
            if folders(tmp_path) == [1]:
                fill(tmp_path, [2], keep_last=1)
            return {}

        def load_state_dict(self, state):
            pass

    fill(tmp_path, [1])
    assert sk.Checkpointer(tmp_path).restore(state_at(0) | {"slow": Slow()}, allow_missing=["slow"]) == 2


def test_restoring_an_older_step_changes_nothing_until_a_save_commits(gate):
    root = gate.folder / "run"
    fill(root, [10, 20, 30])
    before = contents(root)
    with sk.Checkpointer(gate.uri("run"), keep_last=1) as ckpt:
        ckpt.restore(state_at(0), 10)
        with gate.failing("put", "shardkeep.json"), pytest.raises(sk.BackendError):
            ckpt.save(20, state_at(20, run=1))
            ckpt.wait()
        assert contents(root).items() >= before.items() and ckpt.steps() == [10, 20, 30]
        ckpt.save(15, state_at(15, run=1))
    assert folders(root) == [15]


@pytest.mark.parametrize("damage", [None, "data", "manifest"])
def test_superseded_steps_neither_win_nor_take_a_place_in_retention(gate, damage):
    root = gate.folder / "run"
    fill(root, [10, 20, 30, 40])
    if damage:
        corrupt(root, 40, damage)
    # As after a crash between the commit and the pruning, nothing is deleted at first.
    with gate.failing("delete"), sk.Checkpointer(gate.uri("run"), keep_last=2) as ckpt:
        ckpt.restore(state_at(0), 10)
        ckpt.save(15, state_at(15, run=1))
    assert folders(root) == [10, 15, 20, 30, 40] and ckpt.steps() == [10, 15]
    assert resume(root) == (15, 1)
    fill(root, [20], run=2, keep_last=2)
    # A manifest that cannot be read may hold a pin.
    assert folders(root) == [15, 20, *[40] * (damage == "manifest")] and resume(root) == (20, 2)


@pytest.mark.parametrize("damage", ["data", "manifest"])
def test_a_run_that_fell_back_saves_the_corrupt_step_again(tmp_path, damage):
    fill(tmp_path, [1, 2, 3])
    corrupt(tmp_path, 2, damage)
    corrupt(tmp_path, 3, damage)
    with sk.Checkpointer(tmp_path, keep_last=2) as ckpt:
        assert ckpt.restore(state_at(0)) == 1
        ckpt.save(2, state_at(2, run=1))
    assert resume(tmp_path) == (2, 1) and folders(tmp_path) == [1, 2, *[3] * (damage == "manifest")]
    assert len(list((tmp_path / "step-2").iterdir())) == 2


def test_rollbacks_add_up_and_without_retention_delete_nothing(tmp_path):
    with sk.Checkpointer(tmp_path) as ckpt:
        for run, (back, steps) in enumerate(
            [(None, [10, 20, 30, 40]), (20, [25, 30]), (25, [27]), (10, [12])]
        ):
            ckpt.restore(state_at(0), back)
            for step in steps:
                ckpt.save(step, state_at(step, run))
            ckpt.wait()
            assert resume(tmp_path) == (steps[-1], run)
        assert ckpt.steps() == [10, 12] and folders(tmp_path) == [10, 12, 20, 25, 27, 30, 40]
        assert ckpt.restore(state_at(0), 40) == 40


def test_the_restored_step_may_be_saved_again_but_none_below_it(tmp_path):
    with sk.Checkpointer(tmp_path) as ckpt:
        ckpt.save(5, state_at(5), {"loss": 1.0}, pin=True)
    with sk.Checkpointer(tmp_path, keep_last=1) as ckpt:
        ckpt.restore(state_at(0))
        with pytest.raises(sk.CheckpointExistsError, match="below step 5, which was restored"):
            ckpt.save(0, state_at(0))
        ckpt.save(5, state_at(5, run=1))
        ckpt.save(6, state_at(6, run=1))
    assert ckpt.steps() == [5, 6] and sk.read(tmp_path / "step-5")["run"] == 1
    notes = sk.inspect(tmp_path / "step-5").details["notes"]
    assert (notes["metrics"], notes["pinned"]) == ({"loss": 1.0}, True)


def test_a_step_given_as_the_root_does_not_start_from_zero(tmp_path):
    fill(tmp_path, [1])
    with pytest.raises(sk.CheckpointError, match="one checkpoint, and not a root"):
        resume(tmp_path / "step-1")
