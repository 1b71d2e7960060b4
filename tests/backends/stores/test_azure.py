"""What is particular to Azure, against Azurite."""

import random
import time
from dataclasses import replace

import fsspec
import pytest

import shardkeep as sk
from shardkeep.backend import BackendError, ObjectExistsError, ObjectNotFoundError
from support.dict_fs import DictFileSystem
from support.proxy import FOREVER
from support.servers import ACCOUNT, ACCOUNT_KEY
from support.steps import resume, state_at

MIB = 1 << 20
DATA = random.Random(4).randbytes(5 * MIB)

BLOCK, BLOCK_LIST, WHOLE = r"^PUT .*blockid=", r"^PUT .*comp=blocklist", r"^PUT [^?]*$"
DOWNLOAD, LISTING = r"^GET [^?]*$", r"^GET .*comp=list"


@pytest.fixture
def uri(azure):
    return azure.uri()


@pytest.fixture
def proxy(azure, proxy_to):
    return proxy_to(azure)


@pytest.fixture
def through(connect, azure, proxy, uri):
    return lambda **more: connect(uri, azure.at(proxy.endpoint).options, memory_budget=32 * MIB, **more)


@pytest.fixture
def container(azure):
    """The SDK's blocking client, to look at the server by another path than ours."""
    from azure.storage.blob import ContainerClient

    with ContainerClient.from_connection_string(
        azure.storage_options["connection_string"], azure.bucket
    ) as it:
        yield it


@pytest.mark.parametrize("kind", [503, "reset", "lose"])
def test_every_request_is_repeated(through, proxy, azure, uri, kind):
    store = through()
    steps = (BLOCK, BLOCK_LIST, WHOLE, DOWNLOAD, LISTING, "^DELETE", "^HEAD")
    faults = [proxy.inject(kind, step, times=2) for step in steps]
    store.put("large", [DATA], size=len(DATA), exclusive=True)
    store.put("small", [b"small"], exclusive=True)
    assert azure.filesystem().cat_file(f"{uri}/large") == DATA
    assert store.read_range("large", 5, MIB) == DATA[5 : 5 + MIB]
    store.delete(["large"])
    assert list(store.list()) == [store.stat("small")]
    assert [fault.hits for fault in faults] == [2] * len(faults)


def test_retries_end_at_the_timeout(through, proxy):
    store = through(timeout=1)
    proxy.inject(503, times=FOREVER)
    for call in (
        lambda: store.put("a", [DATA]),
        lambda: store.read("a", limit=1),
        lambda: list(store.list()),
    ):
        started = time.monotonic()
        with pytest.raises(BackendError, match=r"the store failed in \d+ attempts"):
            call()
        assert time.monotonic() - started < 5


def test_a_broken_download_goes_on_where_it_stopped(through, proxy):
    through().put("a", [DATA[:MIB]])
    proxy.inject("cut", DOWNLOAD)
    assert through().read_range("a", 7, MIB - 7) == DATA[7:MIB]
    starts = [int(request.headers["x-ms-range"][6:].split("-")[0]) for request in proxy.seen(DOWNLOAD)]
    assert starts[0] == 7 < starts[-1]


def test_a_blob_beyond_the_sdks_first_request_is_read_whole(connect, azure, uri):
    store = connect(uri, azure.options)
    store.put("a", [DATA] * 7)
    assert store.read("a", limit=35 * MIB) == store.read_range("a", 0, 35 * MIB) == DATA * 7


def test_a_commit_is_one_conditional_request(through, proxy):
    through().put("manifest", [b"{}"], exclusive=True)
    (request,) = proxy.requests
    assert request.headers["if-none-match"] == "*"


def test_an_upload_that_another_overtakes_loses_and_mixes_nothing_in(through):
    def overtaken():
        yield DATA
        through().put("a", [DATA[::-1]], exclusive=True)
        yield DATA

    with pytest.raises(ObjectExistsError):
        through().put("a", overtaken(), exclusive=True)
    assert through().read("a", limit=len(DATA)) == DATA[::-1]


def test_a_listing_of_several_pages_is_whole(through, proxy, monkeypatch):
    store, keys = through(), [f"{folder}/{number}" for folder in "abc" for number in range(2)]
    for key in keys:
        store.put(key, [b"x"])
    from azure.storage.blob.aio import ContainerClient

    for name in ("list_blobs", "walk_blobs"):
        real = getattr(ContainerClient, name)
        monkeypatch.setattr(
            ContainerClient, name, lambda *a, real=real, **k: real(*a, **k, results_per_page=2)
        )
    assert [info.key for info in store.list()] == keys
    assert len(proxy.seen(LISTING)) >= 3
    assert [info.key for info in store.list(recursive=False)] == ["a/", "b/", "c/"]


def test_a_page_from_something_else_is_not_an_empty_listing(through, proxy):
    proxy.inject(200, LISTING, body=b"<html><body>Please sign in</body></html>")
    with pytest.raises(BackendError, match="Cannot list"):
        list(through().list())


def test_the_folders_of_a_hierarchical_namespace_are_not_objects(through, container, uri):
    # Azurite has no such namespace, so the blob that stands for a folder is made by hand.
    store, path = through(), uri.split("/", 3)[3]
    container.upload_blob(f"{path}/step", b"", metadata={"hdi_isfolder": "true"})
    for key in ("step/a", "step/b"):
        store.put(key, [b"x"])
    assert [info.key for info in store.list()] == ["step/a", "step/b"]
    assert store.stat("step") is None
    with pytest.raises(ObjectNotFoundError):
        store.read("step", limit=1)
    store.delete(["step/a"])
    assert list(container.list_blob_names(name_starts_with=path)) == [f"{path}/step", f"{path}/step/b"]
    store.delete(["step/b"])
    assert list(container.list_blob_names(name_starts_with=path)) == []


def test_every_form_of_uri_that_adlfs_takes_names_the_same_blob(connect, azure, uri):
    path, host = uri.split("/", 3)[3], f"{ACCOUNT}.dfs.core.windows.net"
    connect(uri, azure.options).put("a", [b"x"])
    for start in (f"az://{azure.bucket}", f"abfss://{azure.bucket}@{host}", f"abfs://{host}/{azure.bucket}"):
        # The connection string overrides the account's host, so every request goes to Azurite.
        store = connect(f"{start}/{path}", azure.options)
        assert store.read("a", limit=1) == b"x"
        assert store.requests.client.fs.account_name == (ACCOUNT if host in start else None)
    with pytest.raises(BackendError, match="not of the form"):
        connect(f"abfs://{host}", azure.options)


def test_credentials_come_from_the_environment(connect, azure, uri, monkeypatch):
    monkeypatch.setenv(*azure.environment.popitem())
    connect(uri).put("a", [b"x"])
    assert azure.filesystem().cat_file(f"{uri}/a") == b"x"


def test_a_shared_access_signature_grants_what_it_names(connect, azure, uri):
    from azure.storage.blob import generate_container_sas

    def login(permission):
        token = generate_container_sas(
            ACCOUNT, azure.bucket, ACCOUNT_KEY, permission=permission, expiry="2999-01-01T00:00:00Z"
        )
        return {"connection_string": f"BlobEndpoint={azure.endpoint}/{ACCOUNT};SharedAccessSignature={token}"}

    connect(uri, storage_options=login("rwdl")).put("a", [DATA])
    reader = connect(uri, storage_options=login("rl"))
    assert reader.read("a", limit=len(DATA)) == DATA
    with pytest.raises(BackendError, match="access was denied") as raised:
        reader.delete(["a"])
    assert "sig=" not in str(raised.value)


def test_a_wrong_key_and_a_missing_container_are_not_a_missing_object(connect, azure, uri):
    wrong = azure.storage_options["connection_string"].replace(ACCOUNT_KEY, "d3Jvbmc=")
    for store, message in [
        (connect(uri, storage_options={"connection_string": wrong}), "access was denied"),
        (connect(replace(azure, bucket="absent").uri(), azure.options), "'absent' does not exist"),
    ]:
        with pytest.raises(BackendError, match=message):
            store.stat("a")
        with pytest.raises(BackendError, match=message):
            store.put("a", [b"x"])


def test_a_token_that_fails_to_arrive_is_asked_for_again(through, monkeypatch):
    from azure.core.exceptions import ClientAuthenticationError

    # A token needs TLS, so the failure is raised where the account key would sign the request.
    store = through()
    signer = type(store.requests.client.fs.service_client.credential)
    real, failures = signer.on_request, [ClientAuthenticationError("No response from the token service")] * 2

    def sign(self, request):
        if failures:
            raise failures.pop()
        real(self, request)

    monkeypatch.setattr(signer, "on_request", sign)
    store.put("a", [b"x"])
    assert not failures and store.stat("a").size == 1


def test_a_checkpointer_prunes_and_is_taken_over(azure, uri):
    rules = {"keep_last": 2, "options": azure.options}
    old = sk.Checkpointer(uri, **rules)
    for step in (10, 20, 30):
        old.save(step, state_at(step, 1))
    old.wait()
    with sk.Checkpointer(uri, **rules) as new:
        new.restore(state_at(0))
        new.save(35, state_at(35, 2))
    with pytest.raises(sk.RootTakenOverError):
        old.save(40, state_at(40, 1))
        old.wait()
    old.close()
    assert resume(uri, options=azure.options) == (35, 2)
    folders = {name.split("/")[2] for name in azure.filesystem().find(uri)}
    assert {name for name in folders if name.startswith("step")} == {"step-30", "step-35"}


def test_another_fsspec_client_may_serve_azures_schemes(connect, monkeypatch):
    class Mine(DictFileSystem):
        protocol = "az"

    monkeypatch.setattr(fsspec, "registry", {"az": Mine})
    monkeypatch.setattr(fsspec, "get_filesystem_class", {"az": Mine}.get)
    monkeypatch.setattr(Mine, "objects", {})
    connect("az://bucket/run").put("a", [b"x"])
    assert Mine.objects == {"bucket/run/a": b"x"}
