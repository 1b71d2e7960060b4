"""Retention keeps what it cannot show to be expendable, and a restore passes over nothing in silence."""

import json
import shutil
from pathlib import Path

import pytest

import shardkeep as sk
from shardkeep.backend import Layer, LayerBackend
from shardkeep.cli import main
from support.faults import plugin
from support.steps import contents, corrupt, fill, folders, resume, state_at

RELEASED_ROOT = Path(__file__).parents[1] / "release" / "version_1" / "root"


def roll_back(root, to, steps, **rules):
    with sk.Checkpointer(root, **rules) as ckpt:
        ckpt.restore(state_at(0), to)
        for step in steps:
            ckpt.save(step, state_at(step, run=1))


def put_by_hand(how, root, step):
    source = root.with_name(f"source-{step}")
    if how == "save":
        sk.save(root / f"step-{step}", state_at(step, run=5), overwrite=True)
    elif how == "convert":
        fill(source, [step], run=5)
        sk.convert(source / f"step-{step}", root / f"step-{step}", overwrite=True)
    elif how == "copy":
        fill(source, [step], run=5)
        shutil.rmtree(root / f"step-{step}", ignore_errors=True)
        shutil.copytree(source / f"step-{step}", root / f"step-{step}")
    else:
        fill(source, [1])
        with sk.Checkpointer(source) as ckpt:
            ckpt.save(2, state_at(step, run=5))
        shutil.rmtree(root / f"step-{step}", ignore_errors=True)
        (source / "step-2").rename(root / f"step-{step}")


@pytest.mark.parametrize("step", [25, 30, 65], ids=["in the range", "over a superseded step", "above it"])
@pytest.mark.parametrize("how", ["save", "convert", "rename", "copy"])
@pytest.mark.parametrize("automatic", [False, True])
def test_a_step_that_is_added_after_a_rollback_wins_and_stays(tmp_path, automatic, how, step):
    root = tmp_path / "run"
    fill(root, [10, 30])
    if automatic:
        corrupt(root, 30)
    roll_back(root, None if automatic else 10, [15, 20])
    put_by_hand(how, root, step)
    assert resume(root) == (step, 5)
    fill(root, [70], keep_last=2)
    assert folders(root) == [step, 70]


def test_a_step_from_a_run_that_rolled_back_supersedes_nothing_here(tmp_path):
    fill(tmp_path / "other", [10, 900])
    roll_back(tmp_path / "other", 10, [50])
    fill(tmp_path / "run", [100, 900])
    shutil.copytree(tmp_path / "other/step-50", tmp_path / "run/step-50")
    assert resume(tmp_path / "run") == (900, 0)
    fill(tmp_path / "run", [901], keep_last=10)
    assert folders(tmp_path / "run") == [50, 100, 900, 901]


def test_a_rollback_on_a_node_that_the_job_has_left_supersedes_nothing_later(tmp_path):
    durable = sk.Tier(tmp_path / "far", every_steps=100, keep_last=3)
    fill(tmp_path / "x", [100, 110, 120], durable=durable)
    roll_back(tmp_path / "x", 110, [120], durable=durable)
    roll_back(tmp_path / "y", None, [200, 300], durable=durable)
    assert resume(tmp_path / "x", durable=durable) == (300, 1)
    roll_back(tmp_path / "x", None, [400], durable=durable)
    assert folders(tmp_path / "far") == [200, 300, 400]


def test_a_rollback_supersedes_the_plain_saves_that_it_found(tmp_path):
    fill(tmp_path, [10])
    sk.save(tmp_path / "step-20", state_at(20))
    roll_back(tmp_path, 10, [15])
    assert resume(tmp_path) == (15, 1)
    fill(tmp_path, [16], keep_last=3)
    assert folders(tmp_path) == [10, 15, 16]


@pytest.mark.parametrize("step", [28, 650])
def test_a_step_that_is_added_to_a_released_root_with_a_rollback_wins_and_stays(tmp_path, step):
    root = shutil.copytree(RELEASED_ROOT, tmp_path / "run")
    sk.save(root / f"step-{step}", state_at(step))
    assert resume(root) == (step, 0)
    for later in (700, 701):
        fill(root, [later], keep_last=3)
    assert sk.Checkpointer(root).steps() == folders(root) == [10, step, 700, 701]


def test_a_running_job_neither_replaces_a_plain_save_nor_loses_its_own_step_to_it(tmp_path):
    fill(tmp_path, [10, 30])
    with sk.Checkpointer(tmp_path, keep_last=1) as ckpt:
        ckpt.restore(state_at(0), 10)
        sk.save(tmp_path / "step-20", state_at(20, run=5))
        ckpt.save(15, state_at(15))
        for _ in range(2):
            with pytest.raises(sk.CheckpointExistsError, match="already holds"):
                ckpt.save(20, state_at(20))
                ckpt.wait()
    assert folders(tmp_path) == [15, 20] and resume(tmp_path) == (20, 5)


class Scrambled(Layer):
    """Stands for encryption, with a key that is fixed."""

    def put(self, key, data, **keywords):
        super().put(key, (bytes(byte ^ 1 for byte in bytes(buffer)) for buffer in data), **keywords)


def make_undecodable(how, root, step):
    manifest = root / f"step-{step}" / "shardkeep.json"
    if how == "flipped bit":
        corrupt(root, step, "manifest")
    elif how == "another key":
        with plugin(LayerBackend("scrambled", Scrambled)):
            sk.save(f"scrambled+file://{root}/step-{step}", state_at(step), overwrite=True)
    elif how == "later version":
        manifest.write_text('{"version": 3}')
    else:
        manifest.unlink()
        manifest.symlink_to(manifest)


@pytest.mark.parametrize("how", ["flipped bit", "another key", "later version", "link loop"])
@pytest.mark.parametrize("indexed", [True, False])
def test_a_step_that_cannot_be_read_stays_with_one_warning_until_it_is_deleted_by_name(
    tmp_path, caplog, capsys, how, indexed
):
    with sk.Checkpointer(tmp_path) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, state_at(step), pin=step == 1)
    for step in (1, 2):
        make_undecodable(how, tmp_path, step)
    if not indexed:
        shutil.rmtree(tmp_path / ".shardkeep")
    before = {path: data for path, data in contents(tmp_path).items() if "step-3" not in path.parts}
    assert resume(tmp_path) == (3, 0)
    fill(tmp_path, [4, 5, 6], keep_last=1)
    assert caplog.text.count("Step 2 is kept") == 1 and "--delete 2" in caplog.text
    assert main(["prune", str(tmp_path), "--keep-last", "1", "--yes"]) == 0
    assert "only --delete STEP removes it" in capsys.readouterr().out
    assert folders(tmp_path) == [1, 2, 6] and contents(tmp_path).items() >= before.items()
    if how in ("flipped bit", "another key"):
        assert main(["prune", str(tmp_path), "--delete", "2"]) == 0 and folders(tmp_path) == [1, 2, 6]
        assert main(["prune", str(tmp_path), "--delete", "2", "--delete", "1", "--yes"]) == 0
        assert folders(tmp_path) == [6]


def test_a_step_of_another_layer_stays(tmp_path):
    sk.save(f"peer+file://{tmp_path}/step-1", state_at(1), options={"replicas": 0})
    before = contents(tmp_path)
    fill(tmp_path, [2, 3], keep_last=1, options={"stale_after": 1e-6})
    assert contents(tmp_path).items() >= before.items()


def test_deleting_by_name_refuses_a_slip_and_lets_no_other_step_go_in_its_favour(tmp_path, capsys):
    fill(tmp_path, [1, 2, 3])
    for flags in (["--delete", "4"], ["--delete", "2", "--pinned", "2"]):
        assert main(["prune", str(tmp_path), *flags, "--yes"]) == 2
    assert main(["prune", str(tmp_path), "--delete", "3", "--keep-last", "1", "--yes"]) == 0
    assert folders(tmp_path) == [2]


@pytest.mark.parametrize("prefix", ["", "dcp+"])
def test_a_copy_by_convert_keeps_pins_and_metrics(tmp_path, capsys, prefix):
    with sk.Checkpointer(tmp_path / "run") as ckpt:
        for step, loss in [(1, 9), (2, 1), (3, 5), (4, 5)]:
            ckpt.save(step, state_at(step), {"loss": loss}, pin=step == 1)
    copy = f"{prefix}file://{tmp_path}/copy"
    for step in ckpt.steps():
        sk.convert(tmp_path / f"run/step-{step}", f"{copy}/step-{step}")
    fill(copy, [5], keep_best=1, metric="loss")
    assert main(["ls", copy, "--json"]) == 0
    rows = [
        (row["step"], row["pinned"], row["metrics"]) for row in json.loads(capsys.readouterr().out)["steps"]
    ]
    assert rows == [(1, True, {"loss": 9}), (2, False, {"loss": 1}), (5, False, {})]


def scored(root, metric, rows):
    with sk.Checkpointer(root, keep_best=1, metric=metric) as ckpt:
        for step, metrics in rows.items():
            ckpt.save(step, state_at(step), metrics)
    return folders(root)


def test_a_misspelt_metric_deletes_nothing_and_warns_once(tmp_path, caplog):
    assert scored(tmp_path, "los", {n: {"loss": loss} for n, loss in enumerate([3, 1, 2, 4])}) == [0, 1, 2, 3]
    [warning] = caplog.messages
    assert "has no metric 'los', only loss. Did you mean 'loss'?" in warning
    assert scored(tmp_path, "loss", {4: {"loss": 5}}) == [1, 4]


def test_the_best_step_of_an_earlier_spelling_stays(tmp_path):
    assert scored(tmp_path, "val_loss", {1: {"val_loss": 1}, 2: {"val_loss": 2}}) == [1, 2]
    assert scored(tmp_path, "val/loss", {n: {"val/loss": n} for n in (3, 4, 5)}) == [1, 2, 3, 5]


def test_until_a_step_has_the_metric_the_best_by_each_other_name_stay(tmp_path):
    rows = {
        n: {"loss": loss, "error": error} for n, (loss, error) in enumerate([(3, 1), (1, 2), (2, 3), (4, 4)])
    }
    assert scored(tmp_path, "eval/loss", rows) == [0, 1, 3]
    assert scored(tmp_path, "eval/loss", {4: {"eval/loss": 1}, 5: {"loss": 1}}) == [4, 5]


def test_steps_between_two_evaluations_still_go(tmp_path):
    rows = {1: {"loss": 1}, 2: {"eval_loss": 1}, 3: {"loss": 1}, 4: None, 5: {"eval_loss": 2}, 6: {"loss": 1}}
    assert scored(tmp_path, "eval_loss", rows) == [2, 6]


@pytest.mark.parametrize("inside", ["", "run"])
def test_a_root_behind_a_dangling_link_or_a_file_does_not_start_afresh(tmp_path, inside):
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    with pytest.raises(sk.BackendError, match=r"link is a link to .*unmounted, which does not exist"):
        resume(tmp_path / "link" / inside)
    (tmp_path / "file").write_text("")
    with pytest.raises(sk.BackendError, match="file is a file, and not a folder"):
        resume(tmp_path / "file" / inside)
    assert sk.Checkpointer(tmp_path / "new" / inside).restore(state_at(0)) is None


def test_a_root_that_is_an_object_does_not_start_afresh(s3):
    sk.save(f"torch+{(root := s3.uri('run.pt'))}", state_at(1), options=s3.options)
    with pytest.raises(sk.BackendError, match="is a file, and not a folder"):
        resume(root, options=s3.options)


def test_a_step_that_is_a_dangling_link_does_not_start_afresh(tmp_path):
    (tmp_path / "step-5").symlink_to(tmp_path / "unmounted")
    with pytest.raises(sk.CorruptCheckpointError, match="step-5"):
        resume(tmp_path)


@pytest.mark.parametrize("name", ["step-000003", "step_3", "step3", "Step-3", "3"])
def test_a_step_that_is_spelt_otherwise_does_not_start_afresh(tmp_path, name):
    (tmp_path / "step-0004").mkdir()
    sk.save(tmp_path / name, state_at(3))
    with pytest.raises(sk.CheckpointError, match=rf"folder {name} holds a checkpoint.*rename it to step-3\."):
        resume(tmp_path)


def test_a_later_step_that_is_spelt_otherwise_is_named(tmp_path, caplog):
    fill(tmp_path, [2])
    sk.save(tmp_path / "step-003", state_at(3))
    assert resume(tmp_path) == (2, 0) and "step-003 was passed over" in caplog.text


@pytest.mark.parametrize("indexed", [True, False])
def test_an_unreadable_old_folder_blocks_no_restore_but_an_unreadable_newest_one_does(gate, indexed):
    fill(gate.uri("run"), [1, 2])
    if not indexed:
        shutil.rmtree(gate.folder / "run" / ".shardkeep")
    with gate.failing("list", "step-1"), gate.failing("read", "step-1"):
        assert resume(gate.uri("run")) == (2, 0)
    with gate.failing("read", "step-2"), pytest.raises(sk.BackendError, match="step-2"):
        resume(gate.uri("run"))


def test_superseded_steps_do_not_win_while_the_step_that_superseded_them_is_unreadable(gate):
    fill(gate.uri("run"), [10, 30])
    roll_back(gate.uri("run"), 10, [15, 16])
    with gate.failing("read", "step-1"), pytest.raises(sk.BackendError, match="step-16"):
        resume(gate.uri("run"))


def test_when_a_rollbacks_only_step_is_damaged_the_superseded_one_is_named(tmp_path):
    fill(tmp_path, [10, 20])
    with sk.Checkpointer(tmp_path) as ckpt:
        ckpt.restore(state_at(0), 10)
        ckpt.save(10, state_at(10, 1))
    corrupt(tmp_path, 10)
    with sk.Checkpointer(tmp_path) as ckpt:
        with pytest.raises(sk.CorruptCheckpointError, match="pass step=20"):
            ckpt.restore(state_at(0))
        assert ckpt.restore(state_at(0), 20) == 20
