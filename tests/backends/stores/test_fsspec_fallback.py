"""Other fsspec protocols, where they fail."""

import ftplib
import gc
import time
import uuid

import pytest

from shardkeep.backend import BackendError, ObjectExistsError
from shardkeep.registry.plugins import registry
from support.dict_fs import DictFile, DictFileSystem
from support.proxy import FOREVER, Proxy
from support.servers import free_port

LARGE = bytes(range(256)) * (1 << 15)


@pytest.fixture
def store(connect, dict_uri):
    return connect(dict_uri, memory_budget="16MiB")


@pytest.fixture
def spoil(monkeypatch):
    """Passes the first call of a client's method through `fault(call)`."""

    def spoil(name, fault, owner=DictFileSystem):
        real, faults = getattr(owner, name), [fault]

        def method(self, path=None, *args, mode=None, **kwargs):
            def call():
                return real(self, path, *args, **kwargs, **({"mode": mode} if mode else {}))

            return faults.pop()(call) if faults else call()

        monkeypatch.setattr(owner, name, method)
        return faults

    return spoil


def reset(call):
    raise ConnectionResetError


def lose_reply(call):
    call()
    raise TimeoutError


def test_resets_and_short_reads_are_repeated(store, spoil):
    left = [spoil("pipe_file", reset), spoil("ls", reset), spoil("rm_file", reset)]
    left.append(spoil("cat_file", lambda call: call()[:-1]))
    store.put("a", [b"abc"])
    assert store.read_range("a", 0, 3) == b"abc"
    assert [info.key for info in store.list()] == ["a"]
    store.delete(["a"])
    assert not DictFileSystem.objects
    assert not any(left)


def test_a_commit_whose_reply_was_lost_is_ours(store, spoil):
    spoil("pipe_file", lose_reply)
    store.put("a", [b"ours"], exclusive=True)
    assert store.read("a", limit=4) == b"ours"


def test_a_commit_that_another_made_meanwhile_is_not(store, spoil):
    def overtaken(call):
        store.put("a", [b"them"])
        raise TimeoutError

    spoil("pipe_file", overtaken)
    with pytest.raises(ObjectExistsError):
        store.put("a", [b"ours"], exclusive=True)


def test_a_rename_whose_reply_was_lost_is_ours(connect, tmp_path, spoil):
    from fsspec.implementations.local import LocalFileSystem

    spoil("mv", lose_reply, LocalFileSystem)
    connect(f"local://{tmp_path}").put("a", [b"ours"], exclusive=True)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a", b"ours")]


def test_a_broken_stream_publishes_nothing_and_spooling_survives_it(connect, store, spoil):
    spoil("write", reset, DictFile)
    with pytest.raises(BackendError, match="spool=True"):
        store.put("a", [LARGE])
    gc.collect()
    assert not DictFileSystem.objects
    spoil("put_file", reset)
    connect(store.uri, spool=True).put("a", [LARGE])
    assert store.read_range("a", 0, len(LARGE)) == LARGE


def test_an_upload_or_a_delete_that_did_nothing_is_noticed(store, spoil):
    spoil("pipe_file", lambda call: None)
    with pytest.raises(BackendError, match="1 bytes were sent, and none were stored"):
        store.put("a", [b"x"])
    store.put("a", [b"x"])
    spoil("rm_file", lambda call: None)
    with pytest.raises(BackendError, match="still there"):
        store.delete(["a"])


def test_a_folder_that_cannot_be_listed_is_not_empty(store, spoil):
    def deny(call):
        raise PermissionError("no")

    spoil("ls", deny)
    with pytest.raises(BackendError, match="access was denied"):
        list(store.list())


def test_an_outage_that_the_client_calls_not_found_is_an_outage(connect, s3):
    # fsspec's HTTP client raises FileNotFoundError for every failure.
    with Proxy(s3.endpoint) as proxy:
        proxy.inject(503, times=FOREVER)
        with pytest.raises(BackendError, match="the store failed"):
            connect(f"{proxy.endpoint}/run", timeout=0.3).stat("a")


def test_ftp_tells_a_denial_from_an_outage(connect, ftp):
    options = {"storage_options": {"password": "not-the-password"}}
    with pytest.raises(BackendError, match="access was denied"):
        connect(f"{ftp}/run", options).stat("a")
    with pytest.raises(BackendError, match="cannot be reached"):
        connect(f"ftp://127.0.0.1:{free_port()}/run", timeout=0.3).stat("a")


def test_an_object_of_unknown_age_looks_new(store, monkeypatch):
    monkeypatch.setattr(DictFileSystem, "info", lambda _, path: {"name": path, "type": "file", "size": 1})
    assert time.time() - store.stat("a").modified < 60


def test_a_protocol_whose_package_is_missing_says_what_to_install(connect):
    import fsspec

    scheme = f"x{uuid.uuid4().hex}"
    fsspec.register_implementation(scheme, "absent_package.FileSystem", errtxt="Install absent-package")
    with pytest.raises(BackendError, match="Install absent-package"):
        connect(f"{scheme}://a/b")


def test_the_fallback_takes_neither_unknown_schemes_nor_the_hub():
    fallback = registry().store("ftp")
    assert not fallback.accepts("hf")
    with pytest.raises(BackendError, match="Did you mean 's3'"):
        registry().store("s33")


def test_a_put_succeeds_when_another_writer_creates_each_of_its_folders_first(connect, ftp, monkeypatch):
    make = ftplib.FTP.mkd

    def second_to_make(client, path):
        make(client, path)
        return make(client, path)

    monkeypatch.setattr(ftplib.FTP, "mkd", second_to_make)
    store = connect(f"{ftp}/{uuid.uuid4().hex}", {"storage_options": {"password": "ftp-password"}})
    store.put("a/b/c", [b"data"])
    assert store.read("a/b/c", limit=10) == b"data"
