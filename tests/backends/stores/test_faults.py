"""S3 and GCS behind a proxy that fails."""

import random
import time
from itertools import pairwise

import pytest

from shardkeep.backend import BackendError, ObjectExistsError, ObjectNotStoredError
from shardkeep_backends.stores.object_store.failures import Cause, RequestFailure
from shardkeep_backends.stores.object_store.retry import RetryState
from support.proxy import FOREVER, Proxy

MIB = 1 << 20
SMALL_PARTS = {"memory_budget": 32 * MIB}
DATA = random.Random(4).randbytes(11 * MIB)

PART = r"^PUT .*(partNumber|upload_id)="
BEGIN = r"^POST .*(\?uploads|uploadType=resumable)"
WHOLE = r"^PUT [^?]*$|uploadType=multipart"
DOWNLOAD = r"^GET [^?]*$|alt=media"
LISTING = r"^GET .*prefix="
DELETION = r"^DELETE|\?delete"


def s3_error(code):
    return f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()


@pytest.fixture
def uri(remote):
    return remote.uri()


@pytest.fixture
def through(connect, remote, proxy, uri):
    return lambda **more: connect(uri, remote.at(proxy.endpoint).options, **SMALL_PARTS, **more)


@pytest.fixture
def direct(connect, remote, uri):
    return connect(uri, remote.options)


@pytest.fixture
def s3_proxy(s3, proxy_to):
    return proxy_to(s3)


@pytest.fixture
def s3_store(connect, s3, s3_proxy):
    return connect(s3.uri(), s3.at(s3_proxy.endpoint).options, **SMALL_PARTS)


@pytest.mark.parametrize("kind", [503, "reset", "lose"])
def test_every_request_is_repeated(through, proxy, remote, uri, kind):
    store = through()
    faults = [proxy.inject(kind, step) for step in (BEGIN, WHOLE, DOWNLOAD, LISTING, DELETION)]
    faults += [proxy.inject(kind, PART), proxy.inject(kind, PART, after=1)]
    store.put("large", [DATA], size=len(DATA))
    store.put("small", [b"small"])
    assert remote.filesystem().cat_file(f"{uri}/large") == DATA
    assert store.read_range("large", 5, MIB) == DATA[5 : 5 + MIB]
    store.delete(["large"])
    assert [info.key for info in store.list()] == ["small"]
    faults.append(proxy.inject(kind))
    assert store.stat("small").size == 5
    assert [fault.hits for fault in faults] == [1] * len(faults)


def test_throttling_and_server_errors_are_repeated(through, proxy):
    for status in (408, 429, 500, 502, 504):
        fault = proxy.inject(status)
        through().put("a", [b"x"])
        assert fault.hits == 1


@pytest.mark.parametrize("kind", ["cut", "freeze"])
def test_a_broken_download_goes_on_where_it_stopped(through, direct, proxy, kind):
    direct.put("a", [DATA[:MIB]])
    proxy.inject(kind, DOWNLOAD)
    buffers = [bytearray(MIB // 3), bytearray(MIB // 3), bytearray(1000)]
    through(timeout=3).read_into("a", 7, list(map(memoryview, buffers)))
    assert b"".join(buffers) == DATA[7 : 7 + sum(map(len, buffers))]
    starts = [int(request.headers["range"][6:].split("-")[0]) for request in proxy.seen(DOWNLOAD)]
    assert starts[0] == 7 < starts[-1]


def test_cut_listings_and_whole_reads_are_repeated(through, direct, proxy):
    direct.put("a", [DATA[:5000]])
    faults = [proxy.inject("cut", step) for step in (DOWNLOAD, LISTING)]
    assert through().read("a", limit=MIB) == DATA[:5000]
    assert [info.key for info in through().list()] == ["a"]
    assert [fault.hits for fault in faults] == [1, 1]


def test_a_resumed_read_never_mixes_two_versions(connect, s3, s3_proxy):
    uri = s3.uri()
    writer = connect(uri, s3.options)
    writer.put("a", [b"o" * MIB])
    s3_proxy.inject("freeze", DOWNLOAD)

    def replace_once():
        if len(s3_proxy.requests) == 1:
            writer.put("a", [b"n" * MIB])

    reader = connect(uri, s3.at(s3_proxy.endpoint).options, timeout=3, progress=replace_once)
    assert set(reader.read_range("a", 0, MIB)) == {ord("n")}


def test_a_stalled_part_is_sent_again(through, direct, proxy):
    fault = proxy.inject("stall", PART, after=1)
    through(timeout=4).put("a", [DATA])
    assert fault.hits == 1
    assert direct.read_range("a", 0, len(DATA)) == DATA


def test_a_slow_transfer_outlasts_the_timeout_and_reports_progress(through, direct, proxy):
    direct.put("a", [DATA[:MIB]])
    beats = []
    store = through(timeout=1.2, progress=lambda: beats.append(time.monotonic()))
    through().stat("a")
    proxy.inject("drip", DOWNLOAD)
    assert store.read_range("a", 0, MIB) == DATA[:MIB]
    assert len(beats) > 4


@pytest.mark.parametrize("kind", [503, "stall"])
def test_retries_end_at_the_timeout(through, proxy, kind):
    through().stat("a")
    store = through(timeout=1)
    proxy.inject(kind, times=FOREVER)
    started = time.monotonic()
    with pytest.raises(BackendError, match=r"Cannot write .*/a: the store failed in \d+ attempts"):
        store.put("a", [b"x"])
    assert 0.7 < time.monotonic() - started < 5


def test_pauses_grow_and_differ():
    def pauses():
        patience = RetryState(600, "A request")
        return [
            patience.pause_after(RequestFailure(Cause.TRANSIENT, ""), answered_before=True) for _ in range(12)
        ]

    first, second = pauses(), pauses()
    assert all(earlier <= later for earlier, later in pairwise(first[:8]))
    assert first[0] < 0.1 and 4 < first[-1] <= 10
    assert not set(first) & set(second)


@pytest.mark.parametrize("status", [401, 403])
def test_a_denial_is_repeated_only_with_one_new_client(through, proxy, status):
    store = through()
    proxy.inject(status, times=FOREVER)
    for call in (
        lambda: store.put("a", [b"x"]),
        lambda: store.put("a", [DATA]),
        lambda: store.read_range("a", 0, 1),
        lambda: store.stat("a"),
        lambda: list(store.list()),
        lambda: store.delete(["a"]),
    ):
        proxy.requests.clear()
        with pytest.raises(BackendError, match="access was denied"):
            call()
        # A refused object may also be looked for in a listing.
        assert len(proxy.requests) in (2, 4)


def test_a_missing_object_that_is_reported_as_a_denial_is_missing(through, direct, proxy):
    direct.put("ab", [b"x"])
    proxy.inject(403, r"(/|%2F)ab?(\?alt=media)?$", times=FOREVER)
    assert through().stat("a") is None
    with pytest.raises(BackendError, match="access was denied"):
        through().read("ab", limit=1)


@pytest.mark.parametrize("how", ["stream", "denied part", "cancelled", "interrupt", "short", "long"])
def test_a_failed_upload_leaves_nothing(through, direct, proxy, remote, uri, how):
    def stream():
        yield DATA
        if how in ("stream", "interrupt"):
            raise ValueError if how == "stream" else KeyboardInterrupt

    def progress():
        if how == "cancelled" and proxy.seen(PART):
            raise ValueError

    if how == "denied part":
        proxy.inject(403, PART, after=1, times=FOREVER)
    if how == "cancelled":
        proxy.inject(503, PART, times=FOREVER)
    size = len(DATA) + {"short": 1, "long": -1}.get(how, 0)
    expected = {"stream": ValueError, "cancelled": ValueError, "interrupt": KeyboardInterrupt}
    store = through(progress=progress)
    with pytest.raises(expected.get(how, BackendError)):
        store.put("a", stream(), size=size)
    assert proxy.seen(BEGIN)
    assert list(direct.list()) == []
    assert remote.unfinished_uploads(uri) == []
    assert len(store.pool.take(store.pool.capacity, lambda: pytest.fail("Memory was not given back.")))


def test_a_refused_exclusive_upload_leaves_no_parts(direct, connect, remote, uri):
    direct.put("a", [b"first"])
    with pytest.raises(ObjectExistsError):
        connect(uri, remote.options, **SMALL_PARTS).put("a", [DATA], exclusive=True)
    assert remote.unfinished_uploads(uri) == []


def test_an_abort_that_fails_is_logged_and_hides_nothing(through, proxy, caplog):
    proxy.inject(400, PART, after=1)
    proxy.inject(403, "^DELETE", times=FOREVER)
    with pytest.raises(BackendError, match="400"):
        through().put("a", [DATA])
    assert "may have left parts behind" in caplog.text


def test_a_commit_is_one_conditional_request(through, proxy):
    through().put("manifest", [b"{}"], exclusive=True)
    (request,) = proxy.requests
    assert request.headers.get("if-none-match") == "*" or "ifGenerationMatch=0" in request.path


def test_a_commit_whose_reply_was_lost_is_ours(through, direct, proxy):
    proxy.inject("lose", WHOLE)
    through().put("manifest", [b"ours"], exclusive=True)
    assert len(proxy.seen(WHOLE)) == 2
    assert direct.read("manifest", limit=10) == b"ours"


def test_the_same_bytes_from_another_job_are_not_ours(through, direct, proxy):
    direct.put("manifest", [b"same"])
    proxy.inject("lose", WHOLE)
    with pytest.raises(ObjectExistsError):
        through().put("manifest", [b"same"], exclusive=True)


@pytest.mark.parametrize("exclusive", [True, False])
def test_a_completion_whose_reply_was_lost_is_ours(through, direct, proxy, remote, exclusive):
    store = through()
    last = -(-len(DATA) // store.part_size(len(DATA), 1)) - 1
    fault = (
        proxy.inject("lose", "^POST .*uploadId")
        if remote.scheme == "s3"
        else proxy.inject("lose", PART, after=last)
    )
    store.put("a", [DATA], exclusive=exclusive)
    assert fault.hits == 1
    assert direct.read_range("a", 0, len(DATA)) == DATA


def test_a_commit_that_cannot_be_checked_is_not_called_refused(through, proxy):
    # A caller that hears "exists" removes its data, which this commit names.
    proxy.inject("lose", WHOLE)
    proxy.inject(403, "^(HEAD|GET)", times=FOREVER)
    with pytest.raises(BackendError):
        through().put("manifest", [b"ours"], exclusive=True)


def test_s3_repeats_a_conflict_and_an_error_inside_a_200(s3_store, s3_proxy):
    faults = [
        s3_proxy.inject(409, WHOLE, body=s3_error("ConditionalRequestConflict")),
        s3_proxy.inject(200, "^POST .*uploadId", body=s3_error("InternalError")),
        s3_proxy.inject(200, "^POST .*uploadId", body=b"  "),
    ]
    s3_store.put("small", [b"x"], exclusive=True)
    s3_store.put("large", [DATA])
    assert [fault.hits for fault in faults] == [1, 1, 1]
    assert [(info.key, info.size) for info in s3_store.list()] == [("large", len(DATA)), ("small", 1)]


def test_s3_notices_keys_that_a_bulk_delete_left(s3_store, s3_proxy):
    def result(code):
        name = s3_store.where("b").split("/", 3)[3]
        return f"<DeleteResult><Error><Key>{name}</Key><Code>{code}</Code></Error></DeleteResult>".encode()

    s3_store.put("b", [b"x"])
    s3_proxy.inject(200, DELETION, body=result("AccessDenied"), times=2)
    with pytest.raises(BackendError, match=r"denied \(1 objects remain, such as .*/b"):
        s3_store.delete(["a", "b"])
    s3_proxy.inject(200, DELETION, body=result("InternalError"))
    s3_store.delete(["a", "b"])
    assert s3_store.stat("b") is None


def test_an_s3_look_alike_without_conditions(s3_store, s3_proxy, caplog):
    s3_proxy.inject(501, WHOLE, body=s3_error("NotImplemented"))
    s3_store.put("a", [b"first"], exclusive=True)
    assert "no conditional create" in caplog.text
    s3_proxy.inject(501, WHOLE, body=s3_error("NotImplemented"))
    with pytest.raises(ObjectExistsError):
        s3_store.put("a", [b"second"], exclusive=True)


@pytest.mark.parametrize(
    ("status", "code"),
    [(501, "NotImplemented"), (400, "MissingContentMD5"), (400, "InvalidRequest"), (400, "BadDigest")],
)
def test_an_s3_look_alike_without_bulk_deletes(s3_store, s3_proxy, status, code):
    s3_store.put("a", [b"x"])
    s3_proxy.inject(status, r"\?delete", body=s3_error(code), times=FOREVER)
    s3_store.delete(["a", "absent"])
    assert s3_store.stat("a") is None


def test_a_refused_checksum_is_repeated_twice_and_the_advice_works(connect, s3, s3_proxy, monkeypatch):
    uri, options = s3.uri(), s3.at(s3_proxy.endpoint).options
    s3_proxy.inject(400, WHOLE, body=s3_error("BadDigest"), times=2)
    connect(uri, options).put("a", [b"x"])
    refusal = s3_proxy.inject(
        400,
        body=s3_error("XAmzContentSHA256Mismatch"),
        times=FOREVER,
        when=lambda request: "x-amz-sdk-checksum-algorithm" in request.headers,
    )
    with pytest.raises(ObjectNotStoredError, match="AWS_REQUEST_CHECKSUM_CALCULATION=when_required"):
        connect(uri, options).put("a", [b"y"])
    assert refusal.hits == 3
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    connect(uri, options).put("a", [DATA, DATA])
    connect(uri, options).delete(["a"])
    assert not s3.filesystem().find(uri)


def test_s3_starts_an_upload_again_after_a_conflict(connect, s3, s3_proxy):
    uri, options = s3.uri(), s3.at(s3_proxy.endpoint).options | SMALL_PARTS

    def put(key, data, size=None, **more):
        s3_proxy.requests.clear()
        s3_proxy.faults.clear()
        conflict = s3_proxy.inject(
            409, f"^POST .*uploadId|{WHOLE}", body=s3_error("ConditionalRequestConflict")
        )
        connect(uri, options, **more).put(key, iter(data), size=size, exclusive=True)
        assert conflict.hits == 1
        assert s3.filesystem().cat_file(f"{uri}/{key}") == b"".join(data)

    put("manifest", [DATA], len(DATA))
    assert not s3_proxy.seen(BEGIN)
    put("spooled", [DATA, DATA[: 2 * MIB]], spool=True)
    assert len(s3_proxy.seen(BEGIN)) == 2
    with pytest.raises(ObjectNotStoredError, match=r"ConditionalRequestConflict.*spool=True"):
        put("streamed", [DATA])
    assert len(s3_proxy.seen("^POST .*uploadId")) == 1
    assert s3.unfinished_uploads(uri) == []


def test_a_directory_bucket_is_listed_only_by_folder(connect, s3):
    with Proxy(s3.endpoint) as proxy:
        proxy.inject(400, r"prefix=[^&]*(?<!%2F)(&|$)", body=s3_error("InvalidRequest"), times=FOREVER)
        store = connect(s3.uri(), s3.at(proxy.endpoint).options)
        assert store.stat("absent") is None
        proxy.inject(403, "^HEAD", times=FOREVER)
        with pytest.raises(BackendError, match="access was denied"):
            store.stat("absent")


def test_s3_follows_a_redirect_that_comes_after_the_body(connect, s3):
    with Proxy(s3.endpoint) as proxy:
        proxy.inject(
            301,
            body=s3_error("PermanentRedirect"),
            headers={"x-amz-bucket-region": "eu-west-1"},
            times=FOREVER,
            when=lambda request: "/eu-west-1/" not in request.headers["authorization"],
        )
        store = connect(s3.uri(), s3.at(proxy.endpoint).options, timeout=10)
        store.put("a", [DATA[:MIB]])
        assert store.read("a", limit=MIB) == DATA[:MIB]


def test_a_page_from_something_else_is_not_an_empty_listing(through, proxy):
    proxy.inject(200, LISTING, body=b"<html><body>Please sign in</body></html>")
    with pytest.raises(BackendError, match="Cannot list"):
        list(through().list())


def test_a_server_that_ignores_ranges_gives_no_wrong_bytes(through, proxy):
    proxy.inject(200, DOWNLOAD, body=b"0123456789")
    with pytest.raises(BackendError, match="ignored the range"):
        through().read_range("a", 4, 2)


def test_s3_follows_a_bucket_to_its_region(s3_store, s3_proxy):
    moved = b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-1</Region></Error>"
    s3_proxy.inject(400, WHOLE, body=moved)
    s3_store.put("a", [DATA[:MIB]])
    assert "/eu-west-1/" in s3_proxy.requests[-1].headers["authorization"]
    assert s3_store.read("a", limit=MIB) == DATA[:MIB]
