"""Whole checkpoints in a database. Nothing here imports the plugin: installing it is enough."""

import json
import multiprocessing
import os
import signal
import sqlite3
import time
from contextlib import closing

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import shardkeep as sk

SMALL_ROWS = {"sqlite_chunk_size": "64KiB"}
WEIGHT = torch.arange(600_000.0).view(600, 1000)


def query(path, sql):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(sql).fetchall()


def in_processes(count, body):
    processes = [multiprocessing.get_context("fork").Process(target=body, args=[n]) for n in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    return [process.exitcode for process in processes]


def test_checkpoints_live_inside_the_one_file(tmp_path):
    folder = tmp_path / "new" / "odd #?%20 name"
    for step in (1, 10):
        sk.save(f"sqlite://{folder}/run.db/step-{step}", {"weight": WEIGHT + step, "step": step})
    assert os.listdir(folder) == ["run.db"]
    (folder / "run.db").rename(tmp_path / "moved.db")
    state = {"weight": torch.empty(600, 1000), "step": 0}
    sk.load(f"sqlite://{tmp_path}/moved.db/step-1", state)
    assert state["step"] == 1 and torch.equal(state["weight"], WEIGHT + 1)


def test_several_ranks_write_at_once(tmp_path):
    uri = f"sqlite://{tmp_path}/run.db/step-1"

    def rank(number):
        torch.set_num_threads(1)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/ranks", rank=number, world_size=3)
        weight = distribute_tensor(WEIGHT, init_device_mesh("cpu", (3,)), [Shard(0)], src_data_rank=None)
        report = sk.save(uri, {"weight": weight, "mine": sk.PerRank(number)}, options=SMALL_ROWS)
        assert report.bytes >= WEIGHT.nbytes // 3
        dist.barrier()

    assert in_processes(3, rank) == [0, 0, 0]
    saved = sk.read(uri)
    assert torch.equal(saved["weight"], WEIGHT) and saved["mine"] == {0: 0, 1: 1, 2: 2}


def test_an_object_may_be_larger_than_the_blob_limit(tmp_path, monkeypatch):
    connect, limit = sqlite3.connect, 100_000

    def connect_with_a_low_limit(*arguments, **keywords):
        connection = connect(*arguments, **keywords)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, limit)
        return connection

    monkeypatch.setattr(sqlite3, "connect", connect_with_a_low_limit)
    with pytest.raises(sk.BackendError, match="too big"):
        sk.save(f"sqlite://{tmp_path}/run.db/a", {"weight": WEIGHT})
    sk.save(f"sqlite://{tmp_path}/run.db/a", {"weight": WEIGHT}, options=SMALL_ROWS)
    assert query(tmp_path / "run.db", "SELECT max(size) FROM shardkeep_objects")[0][0] > 20 * limit
    assert torch.equal(sk.read(f"sqlite://{tmp_path}/run.db/a")["weight"], WEIGHT)


def test_the_hf_format_needs_no_code_here(tmp_path):
    layer = torch.nn.Linear(300, 200)
    uri = f"sqlite://{tmp_path}/run.db/export"
    sk.save(f"hf+{uri}", layer)
    assert sk.inspect(uri).format == "hf"
    assert torch.equal(sk.read(uri)["weight"], layer.weight)
    [(data,)] = query(
        tmp_path / "run.db",
        "SELECT data FROM shardkeep_chunks, shardkeep_objects "
        "WHERE object = id AND key = 'export/model.safetensors'",
    )
    assert json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["weight"]["shape"] == [200, 300]


def test_a_killed_save_leaves_the_old_one_and_its_rows_go_later(tmp_path):
    uri, path = f"sqlite://{tmp_path}/run.db/step-1", tmp_path / "run.db"
    sk.save(uri, {"step": 1})

    def die_in_the_fifth_row(_):
        from shardkeep_sqlite.store import SqliteStore

        append = SqliteStore._append

        def dying(self, key, number, start, chunk, db):
            number = append(self, key, number, start, chunk, db)
            if start == 4 << 16:
                os.kill(os.getpid(), signal.SIGKILL)
            return number

        SqliteStore._append = dying
        torch.set_num_threads(1)
        sk.save(uri, {"weight": WEIGHT}, overwrite=True, options=SMALL_ROWS)

    unfinished = "SELECT count(*) FROM shardkeep_chunks, shardkeep_objects WHERE object = id AND key IS NULL"
    assert in_processes(1, die_in_the_fifth_row) == [-signal.SIGKILL]
    assert sk.read(uri) == {"step": 1}
    sk.save(uri, {"step": 2}, overwrite=True)
    assert query(path, unfinished) == [(4,)]
    query(path, "UPDATE shardkeep_objects SET modified = modified - 90000")
    sk.save(uri, {"step": 3}, overwrite=True)
    assert query(path, "SELECT count(*) FROM shardkeep_chunks") == [(2,)]


def test_a_lost_row_is_corruption(tmp_path):
    uri = f"sqlite://{tmp_path}/run.db/a"
    sk.save(uri, {"weight": WEIGHT}, options=SMALL_ROWS)
    query(tmp_path / "run.db", "DELETE FROM shardkeep_chunks WHERE start = 131072")
    with pytest.raises(sk.CorruptCheckpointError, match="no byte 131072"):
        sk.read(uri, options={"verify": False})


def test_looking_creates_nothing_and_other_tables_are_left_alone(tmp_path):
    with pytest.raises(sk.CheckpointNotFoundError):
        sk.inspect(f"sqlite://{tmp_path}/run.db/step-1")
    assert os.listdir(tmp_path) == []
    query(tmp_path / "run.db", "CREATE TABLE metrics AS SELECT 0.5")
    with pytest.raises(sk.CheckpointNotFoundError):
        sk.inspect(f"sqlite://{tmp_path}/run.db/step-1")
    sk.save(f"sqlite://{tmp_path}/run.db/step-1", {"step": 1})
    assert query(tmp_path / "run.db", "SELECT * FROM metrics") == [(0.5,)]


def test_a_folder_may_end_in_db_too(tmp_path):
    (tmp_path / "all.db").mkdir()
    sk.save(f"sqlite://{tmp_path}/all.db/run.db/step-1", {"step": 1})
    assert os.listdir(tmp_path / "all.db") == ["run.db"]


def test_bad_locations_are_explained(tmp_path):
    with pytest.raises(sk.BackendError, match=r"names no file that ends in \.db"):
        sk.save(f"sqlite://{tmp_path}/run/step-1", {"step": 1})
    (tmp_path / "notes.db").write_text("Not a database. " * 100)
    with pytest.raises(sk.BackendError, match=r"notes\.db: file is not a database"):
        sk.save(f"sqlite://{tmp_path}/notes.db/step-1", {"step": 1})
    assert (tmp_path / "notes.db").read_text() == "Not a database. " * 100


def test_a_lock_that_is_never_released_ends_in_an_error(tmp_path):
    with closing(sqlite3.connect(tmp_path / "run.db", isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        start = time.monotonic()
        with pytest.raises(sk.BackendError, match=r"locked|no progress"):
            sk.save(f"sqlite://{tmp_path}/run.db/step-1", {"step": 1}, timeout=1)
        assert time.monotonic() - start < 20
