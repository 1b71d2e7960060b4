"""The conformance suite for layer plugins."""

import itertools
import os
import random
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

import shardkeep as sk
from shardkeep.coordinator.group import coordinator_of
from shardkeep.coordinator.operation import Operation
from shardkeep.interfaces.format import SupportsStoredObjects
from shardkeep.operations.session import Session
from shardkeep.registry.target import resolve
from shardkeep.testing.forked import on_ranks
from shardkeep.testing.plain_store import Storage, files_of, plain_store
from shardkeep.testing.samples import blank, differences, sharded, tensors

_RANKS = 2
_MIB = 1 << 20


@dataclass(frozen=True)
class LayerUnderTest:
    """The layer under test. Where its store is not `shared`, each rank has a location of its own."""

    name: str
    folder: Path
    options: Callable[[int], Mapping[str, Any]]
    storage: Storage
    shared: bool = True

    def uri(self, rank: int, place: str = "checkpoint") -> str:
        return f"{self.name}+plain://{self.folder}/{0 if self.shared else rank}/{place}"

    def save(self, rank: int, seed: int, place: str = "checkpoint", *, overwrite: bool = False) -> None:
        state = {**sharded(tensors(seed), 0), "seed": seed, "mine": sk.PerRank(rank)}
        sk.save(self.uri(rank, place), state, overwrite=overwrite, timeout=60, options=self.options(rank))

    def load(self, rank: int, place: str = "checkpoint") -> int:
        """Load the checkpoint, assert that all of it comes from one save, and return that save's seed."""
        loaded = sharded(blank(tensors()), 1)
        state: dict[str, Any] = {**loaded, "seed": -1, "mine": sk.PerRank(-1)}
        sk.load(self.uri(rank, place), state, timeout=60, options=self.options(rank))
        assert differences(loaded, sharded(tensors(state["seed"]), 1)) == []
        assert state["mine"].value == rank
        return int(state["seed"])


class LayerContract:
    """Subclass it as `Test...`, and define the fixture `layer_name`. The tests run on two gloo ranks.

    class TestMyLayer(LayerContract):
        @pytest.fixture
        def layer_name(self):
            return "mine"
    """

    survives_a_lost_object: bool = False
    """Set it to True for a layer that loads even after any one stored object is gone."""

    def layer_options(self, rank: int) -> Mapping[str, Any]:
        """Override this if the layer needs options."""
        return {}

    @pytest.fixture
    def subject(self, layer_name: str, tmp_path: Path) -> Iterator[LayerUnderTest]:
        with plain_store() as storage:
            subject = LayerUnderTest(layer_name, tmp_path, self.layer_options, storage)
            target = resolve(subject.uri(0), self.layer_options(0))
            with Operation("look", 60) as operation, Session(target, operation) as session:
                shared = session.store.shared
            storage.open_stores = 0
            yield LayerUnderTest(layer_name, tmp_path, self.layer_options, storage, shared)

    def test_ranks_save_and_load_in_another_sharding(self, subject: LayerUnderTest) -> None:
        def body(rank: int) -> int:
            with pytest.raises(sk.CheckpointNotFoundError):
                subject.load(rank)
            subject.save(rank, 1)
            return subject.load(rank)

        assert on_ranks(_RANKS, body) == [1] * _RANKS

    def test_new_processes_load_what_others_saved(self, subject: LayerUnderTest) -> None:
        def body(rank: int) -> tuple[int, set[str]]:
            return subject.load(rank), set(
                sk.inspect(subject.uri(rank), options=subject.options(rank)).tensors
            )

        on_ranks(_RANKS, lambda rank: subject.save(rank, 1))
        assert on_ranks(_RANKS, body) == [(1, set(tensors()))] * _RANKS

    def test_only_an_overwrite_replaces_a_checkpoint(self, subject: LayerUnderTest) -> None:
        def body(rank: int) -> tuple[int, int]:
            subject.save(rank, 1)
            with pytest.raises(sk.CheckpointExistsError):
                subject.save(rank, 2)
            kept = subject.load(rank)
            subject.save(rank, 3, overwrite=True)
            return kept, subject.load(rank)

        assert on_ranks(_RANKS, body) == [(1, 3)] * _RANKS
        for file in files_of(subject.folder):
            assert tensors(1)["rows"][0].numpy().tobytes() not in file.read_bytes(), f"{file} is left over"

    @pytest.mark.parametrize("victim", range(_RANKS))
    def test_a_crash_at_any_put_leaves_the_old_or_the_new(self, subject: LayerUnderTest, victim: int) -> None:
        def body(rank: int) -> list[tuple[bool, int]]:
            outcomes = []
            for number in itertools.count():
                subject.save(rank, 1, place := f"crash-{number}")
                succeeded = False
                fault = subject.storage.failing_from_put(number) if rank == victim else nullcontext()
                with fault, suppress(sk.BackendError):
                    subject.save(rank, 2, place, overwrite=True)
                    succeeded = True
                outcomes.append((succeeded, subject.load(rank, place)))
                if succeeded:
                    break
            return outcomes

        first, *others = on_ranks(_RANKS, body)
        assert all(outcomes == first for outcomes in others)
        assert first[0] == (False, 1), "a save succeeded although a rank could store nothing"
        assert first[-1] == (True, 2)

    def test_a_lost_or_changed_object_never_loads_as_other_data(self, subject: LayerUnderTest) -> None:
        on_ranks(_RANKS, lambda rank: subject.save(rank, 1))
        objects = {file: file.read_bytes() for file in files_of(subject.folder)}

        def body(rank: int) -> list[str]:
            fatal = []
            for file, lost in itertools.product(objects, (True, False)):
                if rank == 0:
                    _damage_one(objects, file, lost)
                _barrier()
                try:
                    assert subject.load(rank) == 1
                except (sk.CorruptCheckpointError, sk.CheckpointNotFoundError):
                    fatal += [str(file)] if lost else []
                _barrier()
            return fatal

        fatal = on_ranks(_RANKS, body)
        assert not self.survives_a_lost_object or fatal == [[]] * _RANKS

    def test_it_keeps_to_its_own_objects_and_closes_the_store(self, subject: LayerUnderTest) -> None:
        foreign = [subject.folder / f"{rank}/checkpoint/notes.txt" for rank in range(_RANKS)]
        for file in foreign:
            file.parent.mkdir(parents=True)
            file.write_text("Somebody else's.")

        def body(rank: int) -> int:
            subject.save(rank, 1)
            subject.save(rank, 2, overwrite=True)
            subject.load(rank)
            return subject.storage.open_stores

        def remove(rank: int) -> None:
            target = resolve(subject.uri(rank), subject.options(rank), writing=True)
            with Operation("remove", 60) as operation, Session(target, operation) as session:
                operation.watch(session.layer.remove)
                assert isinstance(session.format, SupportsStoredObjects)
                stored = session.format.stored_objects()
                session.store.delete([*stored.markers, *stored.data])

        assert on_ranks(_RANKS, body) == [0] * _RANKS
        # Remove the checkpoint the way a Checkpointer prunes a step.
        for rank in range(_RANKS):
            remove(rank)
        assert sorted(files_of(subject.folder)) == foreign

    def test_ranges_and_sizes_are_those_of_what_was_put(self, subject: LayerUnderTest) -> None:
        if not subject.shared:
            pytest.skip("Outside a save, only a layer on a shared store has to take puts.")
        with _session(subject.uri(0), subject.options(0)) as session:
            for size in (0, 1, _MIB - 1, _MIB, 2 * _MIB + 5):
                data = (random.Random(size).randbytes(size // 2) + bytes(size))[:size]
                session.store.put(key := f"object-{size}", [data[:7], data[7:]], size=size)
                assert {info.key: info.size for info in session.store.list()}[key] == size
                assert session.store.read(key, limit=size) == data
                for start, stop in itertools.combinations(sorted({0, 1, size // 2, _MIB + 1, size}), 2):
                    if stop <= size:
                        assert session.store.read_range(key, start, stop - start) == data[start:stop]

    def test_a_local_path_has_the_bytes_that_a_read_gives(self, subject: LayerUnderTest) -> None:
        def uri(rank: int) -> str:
            return subject.uri(rank).replace("+plain://", "+file://")

        def body(rank: int) -> list[str]:
            sk.save(uri(rank), tensors(), options=subject.options(rank))
            with _session(uri(rank), subject.options(rank)) as session:
                session.layer.before_read(whole=False)
                paths = {info: session.store.local_path(info.key) for info in session.store.list()}
                return [
                    info.key
                    for info, path in paths.items()
                    if path and os.path.isfile(path)
                    if Path(path).read_bytes() != session.store.read(info.key, limit=info.size)
                ]

        assert on_ranks(_RANKS, body) == [[]] * _RANKS

    def test_an_incremental_save_is_whole_without_its_base(self, subject: LayerUnderTest) -> None:
        def body(rank: int) -> list[str]:
            uris = [subject.uri(rank, f"step-{n}").replace("+plain://", "+file://") for n in range(3)]
            options = subject.options(rank)
            for base, uri in itertools.pairwise([None, *uris]):
                assert uri is not None
                sk.save(uri, sharded(tensors(), 0), base=base, options=options)
            _barrier()
            for folder in subject.folder.glob("*/step-[01]") if rank == 0 else ():
                shutil.rmtree(folder)
            _barrier()
            loaded = sharded(blank(tensors()), 1)
            sk.load(uris[-1], loaded, options=options)
            return differences(loaded, sharded(tensors(), 1))

        assert on_ranks(_RANKS, body) == [[]] * _RANKS


@contextmanager
def _session(uri: str, options: Mapping[str, Any]) -> Iterator[Session]:
    with (
        coordinator_of(None).begin("look", 60) as operation,
        Session(resolve(uri, options), operation) as session,
    ):
        yield session


def _damage_one(objects: Mapping[Path, bytes], victim: Path, lost: bool) -> None:
    """Restore all files from `objects`, and then delete `victim` if `lost`, or else flip one of its bits."""
    for file, data in objects.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(data)
    data = objects[victim]
    middle = len(data) // 2
    if lost:
        victim.unlink()
    elif data:
        victim.write_bytes(data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :])


def _barrier() -> None:
    with coordinator_of(None).begin("wait for the other ranks", 60) as operation:
        operation.barrier()
