"""Each deliberate fault fails the test of the suite that is meant to find it."""

import inspect
import uuid
from contextlib import closing, suppress

import pytest

from shardkeep.backend import (
    BackendError,
    FormatBackend,
    LayerBackend,
    ObjectTooShortError,
    RawChunk,
    StoreBackend,
    register_plugin,
)
from shardkeep.registry.target import resolve
from shardkeep.testing import FormatContract, LayerContract, StoreContract, format_contract, layer_contract
from shardkeep.testing.plain_store import plain_store
from shardkeep_backends.stores.memory import MemoryStore

REJECTED = (AssertionError, pytest.fail.Exception)


def run(test, **fixtures):
    test(**{name: fixtures[name] for name in inspect.signature(test).parameters})


class IgnoresExclusive(MemoryStore):
    def put(self, key, data, *, size=None, exclusive=False):
        super().put(key, data)


class KeepsBuffers(MemoryStore):
    def put(self, key, data, **keywords):
        super().put(key, list(data), **keywords)


class PublishesEarly(MemoryStore):
    def put(self, key, data, **keywords):
        super().put(key, [])
        super().put(key, data)


class PadsShortReads(MemoryStore):
    def read_into(self, key, offset, buffers):
        with suppress(ObjectTooShortError):
            super().read_into(key, offset, buffers)


class CachesListings(MemoryStore):
    def list(self, folder="", **keywords):
        return vars(self).setdefault("listing", [*super().list(folder, **keywords)])


class DeletesByPrefix(MemoryStore):
    def delete(self, keys):
        super().delete([info.key for info in self.list() if info.key.startswith(tuple(keys))])


@pytest.mark.parametrize(
    ("store", "test"),
    [
        (IgnoresExclusive, "an_exclusive_put_leaves_a_taken_key_alone"),
        (IgnoresExclusive, "of_racing_exclusive_puts_exactly_one_wins"),
        (KeepsBuffers, "a_large_stream_may_reuse_its_buffer"),
        (PublishesEarly, "a_failed_stream_stores_nothing"),
        (PublishesEarly, "an_object_is_not_seen_while_it_is_written"),
        (PadsShortReads, "a_range_past_the_end_is_an_error"),
        (CachesListings, "another_writers_changes_are_seen_at_once"),
        (DeletesByPrefix, "a_delete_takes_only_what_it_names"),
    ],
)
def test_a_broken_store_is_rejected(store, test):
    def attempt(factory):
        uri = f"suspect://{uuid.uuid4().hex}"
        with register_plugin(StoreBackend(["suspect"], factory)):
            open_store = lambda: resolve(uri, None).open_store(60)  # noqa: E731
            with closing(open_store()) as opened:
                method = getattr(StoreContract(), f"test_{test}")
                run(method, store=opened, open_store=open_store, size=5, known_size=True)

    attempt(MemoryStore)
    with pytest.raises(REJECTED):
        attempt(store)


def is_off_by_one(flat):
    def locate(self, wanted):
        return [
            [RawChunk(c.box, c.key, max(c.offset - 1, 0)) for c in found]
            for found in flat.FlatReader.locate(self, wanted)
        ]

    return {"locate": locate}, {}


def drops_the_checksums(flat):
    def locate(self, wanted):
        found = flat.FlatReader.locate(self, wanted)
        return [[RawChunk(c.box, c.key, c.offset) for c in chunks] for chunks in found]

    return {"locate": locate}, {}


def loses_values(flat):
    return {"values": lambda self, entries: [b"null"] * len(entries)}, {}


def writes_over_the_old_data(flat):
    def prepare(self):
        self.store.delete([info.key for info in self.store.list() if flat.DATA.fullmatch(info.key)])
        return uuid.uuid4().hex.encode()

    return {}, {"prepare": prepare}


def hides_a_failed_commit(flat):
    def commit(self, receipts):
        with suppress(BackendError):
            flat.FlatWriter.commit(self, receipts)

    return {}, {"commit": commit}


def tidies_everything(flat):
    def tidy(self):
        self.store.delete([i.key for i in self.store.list() if i.key not in (flat.INDEX, *self.written)])

    return {}, {"tidy": tidy}


def never_tidies(flat):
    return {}, {"tidy": lambda self: None}


def forgets_the_other_ranks(flat):
    return {}, {"commit": lambda self, receipts: flat.FlatWriter.commit(self, receipts[:1])}


@pytest.mark.parametrize(
    ("fault", "test"),
    [
        (is_off_by_one, "tensors_come_back_bit_for_bit"),
        (drops_the_checksums, "a_changed_byte_is_found_if_there_are_checksums"),
        (loses_values, "values_are_kept_or_refused"),
        (writes_over_the_old_data, "a_crash_at_any_put_leaves_the_old_or_the_new"),
        (hides_a_failed_commit, "a_crash_at_any_put_leaves_the_old_or_the_new"),
        (tidies_everything, "an_overwrite_leaves_foreign_files_alone"),
        (never_tidies, "only_an_overwrite_replaces_a_checkpoint"),
        (forgets_the_other_ranks, "several_ranks_save_and_any_number_load"),
        (None, "it_finds_no_checkpoint_where_there_is_none"),
    ],
)
def test_a_broken_format_is_rejected(flat, fault, test, tmp_path):
    """test_examples.py shows that the format passes without the fault. None is a greedy `detect`."""
    reading, writing = fault(flat) if fault else ({}, {})
    reader, writer = type("R", (flat.FlatReader,), reading), type("W", (flat.FlatWriter,), writing)

    class Suspect(flat.FlatFormat):
        def open(self):
            return reader(flat.read_index(self.context.store))

        def writer(self, job):
            return writer(self.context.store, job)

    suite = FormatContract()
    suite.checksums = True
    backend = FormatBackend("suspect", Suspect, lambda _, listing: not fault or flat.INDEX in listing)
    with register_plugin(backend), plain_store() as storage, pytest.raises(REJECTED):
        subject = format_contract.FormatUnderTest("suspect", tmp_path / "checkpoint", {}, storage)
        run(getattr(suite, f"test_{test}"), subject=subject, overwrite=True)


def put_inverted(self, key, data, **keywords):
    self.inner.put(key, (bytes(byte ^ 255 for byte in bytes(buffer)) for buffer in data), **keywords)


def read_inverted(self, key, offset, buffers):
    self.inner.read_into(key, offset, buffers)
    for buffer in buffers:
        buffer[:] = bytes(byte ^ 255 for byte in buffer)


INVERTS_BUT_FOR_LOCAL_PATH = {
    "put": put_inverted,
    "read_into": read_inverted,
    "local_path": lambda self, key: self.inner.local_path(key),
}


def make_room(self, overwrite=False):
    if self.context.group.rank == 0:
        self.inner.delete([info.key for info in self.inner.list()])


@pytest.mark.parametrize(
    ("methods", "test"),
    [
        ({"before_write": make_room}, "a_crash_at_any_put_leaves_the_old_or_the_new"),
        ({"after_commit": lambda self: None}, "a_lost_or_changed_object_never_loads_as_other_data"),
        ({"remove": lambda self: None}, "only_an_overwrite_replaces_a_checkpoint"),
        (INVERTS_BUT_FOR_LOCAL_PATH, "a_local_path_has_the_bytes_that_a_read_gives"),
        ({"close": lambda self: None}, "it_keeps_to_its_own_objects_and_closes_the_store"),
    ],
)
def test_a_broken_layer_is_rejected(twice, methods, test, tmp_path):
    suite = LayerContract()
    suite.survives_a_lost_object = True
    backend = LayerBackend("suspect", type("Suspect", (twice.TwiceLayer,), methods))
    with register_plugin(backend), plain_store() as storage, pytest.raises(REJECTED):
        subject = layer_contract.LayerUnderTest("suspect", tmp_path, suite.layer_options, storage)
        run(getattr(suite, f"test_{test}"), subject=subject, victim=0)
