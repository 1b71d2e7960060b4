"""An export over an old one is not atomic, but what is there never loads as a mix."""

import itertools
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import shardkeep as sk
from shardkeep_backends.formats.hf.writer import HfWriter
from shardkeep_backends.stores.filesystem import FileStore
from support.faults import faulty
from support.hf_folders import INDEX, MARKER, names_in, read_folder, tensors, tiny_llama, write_folder
from support.models import assert_same

FORMS = {
    "single": {},
    "two": {"max_shard_size": 400},
    "four": {"max_shard_size": 200},
    "named": {"weight_map": {name: f"{name}.safetensors" for name in tensors()}},
    "per-rank": {"consolidate": False},
}


def hf(folder):
    return f"hf+file://{folder}"


def test_an_export_is_not_replaced_unasked(tmp_path):
    write_folder(tmp_path, tensors())
    with pytest.raises(sk.CheckpointExistsError, match="overwrite=True"):
        sk.save(hf(tmp_path), tensors(1))
    assert_same(read_folder(tmp_path), tensors())


@pytest.mark.parametrize(("old", "new"), list(itertools.product(FORMS, repeat=2)))
def test_no_stale_weights_are_left_and_other_files_stay(tmp_path, old, new):
    folder, fresh = tmp_path / "over", tmp_path / "fresh"
    sk.save(hf(folder), tensors(), options=FORMS[old])
    others = ["README.md", "tokenizer.json", "training_args.bin", "sharded/notes.txt"]
    (folder / "sharded").mkdir(exist_ok=True)
    for name in [*others, "pytorch_model.bin"]:
        (folder / name).write_text(name)
    sk.save(hf(folder), tensors(1), overwrite=True, options=FORMS[new])
    sk.save(hf(fresh), tensors(1), options=FORMS[new])
    assert names_in(folder) == sorted([*names_in(fresh), *others])
    assert_same(sk.read(folder), tensors(1))


def test_only_the_old_models_files_are_removed(tmp_path):
    folder = write_folder(tmp_path / "model", tensors(), ["a.safetensors", "b.safetensors"])
    save_file(tensors(), folder / "adapter_model.safetensors")
    (folder / "notes.txt").write_text("mine")
    index = json.loads((folder / INDEX).read_text())
    (folder / INDEX).write_text(json.dumps({"weight_map": index["weight_map"] | {"x": "notes.txt"}}))
    sk.save(hf(folder), tensors(1), overwrite=True)
    assert names_in(folder) == ["adapter_model.safetensors", "model.safetensors", "notes.txt"]


def test_a_config_that_stays_is_made_to_fit(tmp_path):
    write_folder(tmp_path, tensors())
    (tmp_path / "config.json").write_text(text := '{"model_type": "x",   "dtype": "float32"}')
    sk.save(hf(tmp_path), tensors(), overwrite=True)
    assert (tmp_path / "config.json").read_text() == text
    sk.save(hf(tmp_path), tensors(), overwrite=True, options={"dtype": "float16"})
    assert json.loads((tmp_path / "config.json").read_text())["dtype"] == "float16"


def test_a_stray_file_does_not_hide_per_rank_shards(tmp_path):
    write_folder(tmp_path, tensors())
    save_file(tensors(), tmp_path / "consolidated.safetensors")
    for seed, options in enumerate([FORMS["per-rank"], FORMS["per-rank"], FORMS["two"]], 1):
        sk.save(hf(tmp_path), tensors(seed), overwrite=True, options=options)
        assert_same(sk.read(tmp_path), tensors(seed))
    assert "consolidated.safetensors" in names_in(tmp_path)


def test_what_describes_a_quantization_goes_only_with_the_codes(tmp_path):
    codes = {"up.weight": torch.ones(2, 2, dtype=torch.uint8), "up.weight_scale": torch.ones(1)}
    source, folder = write_folder(tmp_path / "in", codes), tmp_path / "out"
    (source / "hf_quant_config.json").write_text("{}")
    (source / "config.json").write_text(
        json.dumps(config := {"quantization_config": {"quant_method": "x"}, "compression_config": {}})
    )
    sk.convert(hf(source), hf(folder))
    assert json.loads((folder / "config.json").read_text()) == config
    assert "hf_quant_config.json" in names_in(folder)
    sk.save(hf(folder), tensors() | {"mask": torch.ones(2, 2, dtype=torch.uint8)}, overwrite=True)
    assert json.loads((folder / "config.json").read_text()) == {}
    assert names_in(folder) == ["config.json", "model.safetensors"]


def snapshots_during(export, folder, monkeypatch):
    """Copies of the folder after each change, as a crash at that moment would leave it."""
    copies, put, delete = [], FileStore.put, FileStore.delete

    def keep(*_):
        copies.append(shutil.copytree(folder, folder.with_name(f"crash-{len(copies)}")))

    with monkeypatch.context() as patch:
        patch.setattr(FileStore, "put", lambda *arguments, **keywords: keep(put(*arguments, **keywords)))
        patch.setattr(FileStore, "delete", lambda self, keys: [keep(delete(self, [key])) for key in keys])
        export()
    return copies


@pytest.mark.parametrize(("old", "new"), [("8KB", "8KB"), ("1GB", "8KB"), ("8KB", "1GB"), ("1GB", None)])
def test_a_crash_at_any_step_never_loads_as_a_mix(tmp_path, monkeypatch, old, new):
    from transformers import AutoModelForCausalLM

    models, folder = [tiny_llama(0), tiny_llama(1)], tmp_path / "export"
    models[0].save_pretrained(folder, max_shard_size=old)
    torch.save(tiny_llama(2).state_dict(), folder / "pytorch_model.bin")
    models[1].config.rms_norm_eps = 0.5
    options = {"max_shard_size": new, "consolidate": bool(new), "threads": 1}
    crashes = snapshots_during(
        lambda: sk.save(hf(folder), models[1], overwrite=True, options=options), folder, monkeypatch
    )
    for crash in crashes[:-1]:
        with pytest.raises(sk.CheckpointNotFoundError, match="incomplete"):
            sk.read(crash)
        if {INDEX, "model.safetensors", "pytorch_model.bin"} & set(names_in(crash)):
            loaded = AutoModelForCausalLM.from_pretrained(crash)
            assert_same(loaded.state_dict(), models[loaded.config.rms_norm_eps == 0.5].state_dict())
    assert len(crashes) > 5
    assert MARKER not in names_in(crashes[-1])


def test_the_next_export_clears_up_after_a_crash(tmp_path, monkeypatch):
    folder = write_folder(tmp_path / "export", tensors(), ["a.safetensors", "b.safetensors"], index=None)
    options = FORMS["named"] | {"threads": 1}
    crashes = snapshots_during(
        lambda: sk.save(hf(folder), tensors(1), overwrite=True, options=options), folder, monkeypatch
    )
    for crash in crashes:
        sk.save(hf(crash), tensors(2), overwrite=True)
        assert names_in(crash) == ["model.safetensors"]


@pytest.mark.parametrize("replacing", [False, True])
def test_a_failed_write_on_one_rank_fails_all_and_leaves_no_weights(ranks, tmp_path, replacing):
    if replacing:
        write_folder(tmp_path, tensors())

    def body(rank):
        put = FileStore.put

        def full(self, key, data, **keywords):
            if rank == 1:
                raise sk.BackendError("The disk is full.")
            put(self, key, data, **keywords)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(sk.BackendError, match="disk is full"):
            patch.setattr(FileStore, "put", full)
            sk.save(hf(tmp_path), tensors(1), overwrite=replacing, options=FORMS["four"])

    ranks.run(2, body)
    assert names_in(tmp_path) == [MARKER] * replacing


def test_a_failed_fetch_releases_every_thread(tmp_path, monkeypatch):
    import threading

    from shardkeep.engine.gathering import Gatherer

    fetch, calls = Gatherer.fetch, itertools.count()
    monkeypatch.setattr(
        Gatherer, "fetch", lambda *arguments: fetch(*arguments) if next(calls) != 5 else 1 / 0
    )
    before = set(threading.enumerate())
    with pytest.raises(sk.CheckpointError, match="ZeroDivisionError"):
        sk.save(hf(tmp_path), {"w": torch.ones(1 << 22)}, timeout=20, options={"memory_budget": "32MiB"})
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive()
    assert names_in(tmp_path) == []


def test_two_exports_at_once_do_not_leave_a_mix(tmp_path, monkeypatch):
    write = HfWriter.write

    def interrupted(self, ticket):
        monkeypatch.undo()
        with pytest.raises(sk.CheckpointExistsError):
            sk.save(hf(tmp_path), tensors(1))
        sk.save(hf(tmp_path), tensors(1), overwrite=True, options=FORMS["two"])
        return write(self, ticket)

    monkeypatch.setattr(HfWriter, "write", interrupted)
    with pytest.raises(sk.CheckpointExistsError, match="at the same time"):
        sk.save(hf(tmp_path), tensors(), options=FORMS["two"])
    with pytest.raises(sk.CheckpointNotFoundError, match="incomplete"):
        sk.read(tmp_path)


def test_ranks_that_do_not_share_the_folder_commit_nothing(ranks):
    def body(rank):
        with pytest.raises(sk.CheckpointError, match="cannot see it"):
            sk.save("hf+memory://unshared-export", tensors(), options=FORMS["two"])

    ranks.run(2, body)


@pytest.mark.parametrize("deleted_at", [1, 2, 3])
def test_an_overwrite_goes_on_if_another_export_deletes_the_index_that_it_listed(tmp_path, deleted_at):
    uri, options, reads = f"hf+faulty://{tmp_path}", {"max_shard_size": 100}, []

    def delete_index(operation, key):
        if (operation, key) == ("read", "model.safetensors.index.json"):
            reads.append(key)
            if len(reads) == deleted_at:
                (tmp_path / key).unlink()

    with faulty(delete_index):
        sk.save(uri, {"a": torch.zeros(20), "b": torch.zeros(20)}, options=options)
        sk.save(uri, {"a": torch.ones(20), "b": torch.ones(20)}, overwrite=True, options=options)
    assert len(reads) >= deleted_at
    assert [tensor.sum() for tensor in sk.read(tmp_path).values()] == [20, 20]
