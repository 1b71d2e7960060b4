"""Credentials, endpoints, child processes, and telling failures apart."""

import datetime
import ipaddress
import multiprocessing
import subprocess
import sys
import time
import traceback
from dataclasses import replace

import pytest

import shardkeep as sk
from shardkeep.backend import BackendError, ObjectNotFoundError
from support.proxy import Proxy
from support.servers import MINIO, Server, free_port, run_emulator

MIB = 1 << 20
CALLS = {
    "put": lambda store: store.put("a", [b"x"]),
    "upload": lambda store: store.put("a", [bytes(17 * MIB)]),
    "read": lambda store: store.read("a", limit=1),
    "range": lambda store: store.read_range("a", 0, 1),
    "stat": lambda store: store.stat("a"),
    "list": lambda store: list(store.list()),
    "delete": lambda store: store.delete(["a"]),
}


def test_a_missing_bucket_is_not_a_missing_object(connect, remote):
    store = connect(replace(remote, bucket="no-such-bucket").uri(), remote.options)
    for call in CALLS.values():
        with pytest.raises(BackendError, match="the bucket 'no-such-bucket' does not exist"):
            call(store)
    with pytest.raises(ObjectNotFoundError):
        CALLS["read"](connect(remote.uri(), remote.options))


def test_an_endpoint_that_never_answered_is_given_up_early(connect, remote, monkeypatch):
    monkeypatch.setattr("shardkeep_backends.stores.object_store.retry.FIRST_CONTACT_SECONDS", 0.1)
    port = free_port()
    store = connect(remote.uri(), remote.at(f"http://127.0.0.1:{port}").options, timeout=600)
    for call in CALLS.values():
        with pytest.raises(BackendError, match=f"the endpoint cannot be reached.*127.0.0.1:{port}"):
            call(store)


def test_an_endpoint_that_has_answered_is_waited_for(connect, remote, monkeypatch):
    monkeypatch.setattr("shardkeep_backends.stores.object_store.retry.FIRST_CONTACT_SECONDS", 0.01)
    with Proxy(remote.endpoint) as proxy:
        options = remote.at(proxy.endpoint).options
        connect(remote.uri(), options).stat("a")
    started = time.monotonic()
    with pytest.raises(BackendError, match="cannot be reached"):
        connect(remote.uri(), options, timeout=0.6).stat("a")
    assert time.monotonic() - started > 0.4


@pytest.mark.parametrize(
    ("scheme", "package", "extra"),
    [("s3", "s3fs", "s3"), ("gcs", "gcsfs.core", "gcs"), ("az", "adlfs", "azure")],
)
def test_a_missing_extra_says_what_to_install(connect, monkeypatch, scheme, package, extra):
    monkeypatch.delitem(sys.modules, f"shardkeep_backends.stores.object_store.{extra}", raising=False)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(BackendError, match=rf'pip install "shardkeep\[{extra}\]"'):
        connect(f"{scheme}://bucket/run")


def test_a_client_that_is_too_old_is_refused_before_any_request(remote, proxy, tmp_path, monkeypatch):
    package, version = {"s3": ("aiobotocore", "2.5.4"), "gs": ("gcsfs", "2024.12.0")}[remote.scheme]
    folder = tmp_path / f"{package}-{version}.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(BackendError, match=f"needs {package} .* or later, and {version} is installed"):
        sk.save(remote.uri(), {"step": 1}, options=remote.at(proxy.endpoint).options)
    assert not proxy.requests


def test_the_sdks_own_chain_is_used_and_a_change_to_it_is_seen(connect, remote, proxy, monkeypatch):
    uri = remote.uri()
    options = {} if remote.scheme == "s3" else {"storage_options": {"token": "anon"}}
    for server in (remote, remote.at(proxy.endpoint)):
        for name, value in server.environment.items():
            monkeypatch.setenv(name, value)
        connect(uri, options).put("a", [server.endpoint.encode()])
    assert len(proxy.requests) == 1
    assert remote.filesystem().cat_file(f"{uri}/a") == proxy.endpoint.encode()


def test_a_wrong_secret_is_a_denial_that_does_not_show_it(connect, s3):
    with Proxy(s3.endpoint) as proxy:
        if not MINIO:  # Moto checks no signatures.
            refusal = b"<Error><Code>Bad</Code><Message>not hunter2-secret</Message></Error>"
            proxy.inject(403, body=refusal, times=2)
        options = {**s3.at(proxy.endpoint).storage_options, "secret": "hunter2" + "-secret"}
        with pytest.raises(BackendError, match="access was denied") as raised:
            list(connect(s3.uri(), storage_options=options).list())
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))
    assert len(proxy.requests) == 2


def test_s3_options_reach_the_requests(connect, s3):
    extra = {"StorageClass": "REDUCED_REDUNDANCY", "Metadata": {"team": "a"}, "ChecksumAlgorithm": "SHA256"}
    uri = s3.uri()
    options = {**s3.storage_options, "s3_additional_kwargs": extra}
    store = connect(uri, storage_options=options, memory_budget="16MiB")
    for size in (1, 6 * MIB):
        store.put("a", [bytes(size)])
        assert s3.filesystem().info(f"{uri}/a")["StorageClass"] == "REDUCED_REDUNDANCY"
        assert s3.filesystem().metadata(f"{uri}/a", refresh=True)["team"] == "a"
        assert store.read("a", limit=size) == bytes(size)


def test_gcs_sends_its_token_and_the_paying_project(connect, gcs):
    from google.oauth2.credentials import Credentials

    token = Credentials("a-raw-token", expiry=datetime.datetime(2999, 1, 1))
    with Proxy(gcs.endpoint) as proxy:
        options = {"endpoint_url": proxy.endpoint, "token": token, "requester_pays": "payer"}
        connect(gcs.uri(), storage_options=options).put("a", [b"x"])
    (request,) = proxy.requests
    assert request.headers["authorization"] == "Bearer a-raw-token"
    assert "userProject=payer" in request.path


def test_gs_and_gcs_are_one_store(connect, gcs):
    uri = gcs.uri()
    connect(uri.replace("gs://", "gcs://"), gcs.options).put("a", [b"x"])
    assert connect(uri, gcs.options).read("a", limit=1) == b"x"


def test_stores_share_one_client(connect, remote):
    first, second = (connect(remote.uri(), remote.options) for _ in range(2))
    assert first.requests.client is second.requests.client


def test_a_bucket_can_be_the_location(connect, remote):
    key = remote.uri("a").split("/", 3)[3]
    store = connect(f"{remote.scheme}://{remote.bucket}", remote.options)
    store.put(key, [b"x"])
    assert [info.key for info in store.list(key[:-1])] == [key]
    assert store.stat("") is None
    with pytest.raises(BackendError, match="is a bucket"):
        store.put("", [b"x"])


def test_names_that_lead_elsewhere_are_refused(connect, remote):
    for location in ("/", f"{remote.bucket}/a/../b"):
        with pytest.raises(BackendError, match="not of the form"):
            connect(f"{remote.scheme}://{location}", remote.options)
    for key in ("../a", "/a", "a" * 1024):
        with pytest.raises(BackendError, match=r"points outside|exceeds 1024 bytes"):
            connect(remote.uri(), remote.options).stat(key)


def test_a_consoles_folder_marker_is_not_an_object(connect, s3):
    uri = s3.uri()
    for folder in ("", "sub/"):
        s3.filesystem().call_s3("put_object", Bucket=s3.bucket, Key=f"{uri.split('/', 3)[3]}/{folder}")
    store = connect(uri, s3.options)
    assert list(store.list()) == []
    assert [info.key for info in store.list(recursive=False)] == ["sub/"]


def test_s3_over_tls(connect, tmp_path):
    """botocore frames bodies differently there, with a trailing checksum."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives import serialization as pem
    from cryptography.hazmat.primitives.asymmetric import ec

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    (tmp_path / "server.pem").write_bytes(
        key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
        + certificate.public_bytes(pem.Encoding.PEM)
    )
    with run_emulator("s3", tmp_path) as port:
        server = Server("s3", f"https://127.0.0.1:{port}")
        options = {**server.storage_options, "client_kwargs": {"verify": str(tmp_path / "server.pem")}}
        store = connect(server.uri(), storage_options=options, memory_budget="16MiB")
        store.requests.call(lambda _: store.call("create_bucket"))
        for data in (b"", b"small", bytes(range(256)) * 25_000):
            store.put("a", [data])
            assert store.read("a", limit=len(data)) == data


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_works_and_leaves_the_parent_working(connect, remote):
    uri = remote.uri()
    inherited = connect(uri, remote.options)
    inherited.put("parent", [b"x"])

    def child():
        connect(uri, remote.options).put("new", [b"x"])
        inherited.put("inherited", [b"x"])

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert [info.key for info in inherited.list()] == ["inherited", "new", "parent"]


def test_a_new_process_can_finish_an_upload_after_its_main_thread(connect, remote):
    uri = remote.uri()
    program = f"""
import sys, threading
from shardkeep.registry.target import resolve

target = resolve({uri!r}, {remote.at(remote.endpoint.replace("127.0.0.1", "localhost")).options!r})
assert not {{"s3fs", "gcsfs", "botocore", "torch"}} & set(sys.modules)

def upload():
    threading.main_thread().join()
    store.put("a", [bytes(17 << 20)])

store = target.open_store(20)
threading.Thread(target=upload).start()
"""
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=90)
    assert (child.returncode, child.stderr) == (0, "")
    assert connect(uri, remote.options).stat("a").size == 17 * MIB
