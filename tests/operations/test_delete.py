"""`sk.delete`, `sk.wait` and `group=sk.ALONE`."""

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardkeep as sk
from support.steps import contents, corrupt, fill, state_at


@pytest.mark.parametrize("format", ["native", "dcp"])
def test_only_shardkeeps_files_are_deleted(tmp_path, format):
    sk.save(f"{format}+file://{tmp_path}", state_at(1))
    (tmp_path / "notes.txt").write_text("mine")
    assert sk.delete(tmp_path) is True
    assert contents(tmp_path) == {tmp_path / "notes.txt": b"mine"}
    assert sk.delete(tmp_path) is False


def test_in_a_bucket(remote):
    sk.save(uri := remote.uri("one"), state_at(1), options=remote.options)
    sk.save(f"{uri}-more", state_at(2), options=remote.options)
    assert sk.delete(uri, options=remote.options)
    assert not remote.filesystem().find(uri + "/")
    assert sk.read(f"{uri}-more", options=remote.options)["step"] == 2


def test_damaged_and_unfinished_saves(tmp_path):
    fill(tmp_path, [1, 2, 3])
    corrupt(tmp_path, 1, "manifest")
    (tmp_path / "step-2/shardkeep.json").unlink()
    assert sk.delete(tmp_path / "step-1")
    sk.delete(tmp_path / "step-2")
    assert {path.relative_to(tmp_path).parts[0] for path in contents(tmp_path)} == {"step-3"}


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: dcp.save({"w": torch.ones(2)}, checkpoint_id=path), "did not write"),
        (lambda path: sk.save(f"hf+file://{path}", {"w": torch.ones(2)}), "cannot tell its files"),
        (lambda path: torch.save({"w": torch.ones(2)}, path), "cannot tell its files"),
        (lambda path: fill(path, [1]), "root of a run"),
        (lambda path: (sk.save(path.with_name("real"), state_at(1)), path.symlink_to("real")), "is a link"),
    ],
)
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_what_is_refused(tmp_path, write, message):
    write(tmp_path / "it")
    before = contents(tmp_path)
    with pytest.raises(sk.CheckpointError, match=message):
        sk.delete(tmp_path / "it")
    assert contents(tmp_path) == before


def test_wait_ends_every_background_save_and_raises_once(tmp_path):
    saves = [sk.async_save(tmp_path / str(n), state_at(n), options={"max_in_flight": 2}) for n in (1, 2)]
    sk.wait()
    assert all(save.done() for save in saves)
    with pytest.raises(sk.CheckpointExistsError):
        sk.async_save(tmp_path / "1", state_at(3))
        sk.wait()
    sk.wait()


def test_one_rank_saves_and_loads_alone(ranks, tmp_path):
    def body(rank):
        if rank == 1:
            sk.save(tmp_path / "a", state_at(1), group=sk.ALONE, timeout=20)
            sk.async_save(tmp_path / "b", state_at(2), group=sk.ALONE, timeout=20).result()
            with sk.Checkpointer(tmp_path / "run", group=sk.ALONE, timeout=20) as steps:
                steps.save(3, state_at(3))
            for name, step in [("a", 1), ("b", 2), ("run", 3)]:
                sk.load(tmp_path / name, state := state_at(0), group=sk.ALONE, timeout=20)
                assert state["step"] == step
        return sk.save(tmp_path / "all", state_at(4)).committed

    assert ranks.run(2, body) == [True, True]
    assert [sk.inspect(tmp_path / name).world_size for name in ("a", "all")] == [1, 2]


@pytest.mark.parametrize("name", ["latest", "min:loss"])
def test_a_name_for_a_step_is_refused_with_the_steps_own_uri(tmp_path, name):
    assert not sk.delete(tmp_path / name)
    with sk.Checkpointer(tmp_path) as checkpointer:
        checkpointer.save(7, state_at(7), {"loss": 1.0})
    with pytest.raises(sk.CheckpointError, match=r"Nothing was deleted.*/step-7\.$"):
        sk.delete(tmp_path / name)
    sk.verify(tmp_path / "step-7")
