"""S3, GCS and Azure servers on 127.0.0.1, as a pytest plugin.

    def test_round_trip(s3):                 # or `gcs` or `azure`; `remote` is `s3` and `gcs` in turn
        sk.save(s3.uri(), state, options=s3.options)

A `Server` can be pickled, so it also works in pool ranks. S3 is moto, unless TEST_MINIO names a MinIO
binary; then a skipped test is a failure. A test with the fixture `s3`, or the parameter "s3", gets
the mark `s3`. Azure tests get the mark `azure` in the same way. They skip unless TEST_AZURITE names
Azurite's blob server; then a skipped test is a failure.
"""

import base64
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

# With these, no client asks a metadata address for credentials, or finds those of the developer.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AZURE_TOKEN_CREDENTIALS": "EnvironmentCredential",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "FETCH_RAW_TOKEN_EXPIRY": "false",
}
_CREDENTIALS = ("AWS_CONTAINER_", "AWS_WEB_", "AWS_PROFILE", "AZURE_")
for _name in [name for name in os.environ if name.startswith(_CREDENTIALS)]:
    del os.environ[_name]
os.environ.update(OFFLINE)

MINIO = os.environ.get("TEST_MINIO")
AZURITE = os.environ.get("TEST_AZURITE")
KEY, SECRET = "test-access-key", "test-secret-key"
ACCOUNT, ACCOUNT_KEY = "tester", base64.b64encode(SECRET.encode()).decode()
_EMULATORS = str(Path(__file__).with_name("emulators.py"))


@dataclass(frozen=True)
class Server:
    scheme: str
    endpoint: str
    bucket: str = "checkpoints"

    def uri(self, name=""):
        """A location that no other test uses."""
        return f"{self.scheme}://{self.bucket}/{uuid.uuid4().hex[:12]}/{name}".removesuffix("/")

    @property
    def storage_options(self):
        if self.scheme == "abfs":
            login = f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY}"
            return {"connection_string": f"{login};BlobEndpoint={self.endpoint}/{ACCOUNT}"}
        login = {"key": KEY, "secret": SECRET} if self.scheme == "s3" else {"token": "anon", "project": "t"}
        return {"endpoint_url": self.endpoint, **login}

    @property
    def options(self):
        """The `options` argument that reaches this server."""
        return {"storage_options": self.storage_options}

    @property
    def environment(self):
        """Variables that lead the SDK's own chain to this server, for a call with no options."""
        if self.scheme == "s3":
            return {
                "AWS_ENDPOINT_URL": self.endpoint,
                "AWS_ACCESS_KEY_ID": KEY,
                "AWS_SECRET_ACCESS_KEY": SECRET,
            }
        if self.scheme == "abfs":
            return {"AZURE_STORAGE_CONNECTION_STRING": self.storage_options["connection_string"]}
        return {"STORAGE_EMULATOR_HOST": self.endpoint, "FSSPEC_GS_TOKEN": "anon"}

    def at(self, endpoint):
        """The same server, reached through a proxy."""
        return replace(self, endpoint=endpoint)

    def filesystem(self):
        """A stock fsspec client, to look at the server by another path than ours."""
        import fsspec

        return fsspec.filesystem(self.scheme, use_listings_cache=False, **self.storage_options)

    def unfinished_uploads(self, uri):
        """The names of the uploads under `uri` that were neither completed nor aborted."""
        prefix = uri.partition(f"{self.bucket}/")[2]
        if self.scheme == "s3":
            reply = self.filesystem().call_s3("list_multipart_uploads", Bucket=self.bucket)
            names = [upload["Key"] for upload in reply.get("Uploads", [])]
        else:
            with urllib.request.urlopen(f"{self.endpoint}/uploads") as reply:
                names = json.load(reply)
        return [name for name in names if name.startswith(prefix)]


def free_port():
    """The port is below those that the kernel gives to clients, so no client takes it before the server."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := 20000 + secrets.randbelow(12000))):
            return port


@contextmanager
def _running(command, port, environment=None):
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | (environment or {}))
        try:
            deadline = time.monotonic() + 90
            while not _listens(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command} did not start:\n{log.read().decode()}")
                time.sleep(0.05)
            yield
        finally:
            process.kill()
            process.wait()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_emulator(kind, folder):
    """Runs the "s3", "gcs" or "ftp" server of emulators.py, and gives its port."""
    port = free_port()
    with _running([sys.executable, "-P", _EMULATORS, kind, str(port), str(folder)], port):
        yield port


@contextmanager
def _run_minio(binary, folder):
    port = free_port()
    command = [binary, "server", "--quiet", "--address", f"127.0.0.1:{port}"]
    command += ["--certs-dir", f"{folder}/certs", f"{folder}/data"]
    environment = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    with _running(command, port, environment | {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}):
        yield port


@contextmanager
def run_s3(minio=MINIO):
    """An S3 server with one empty bucket: the given MinIO binary, or moto."""
    with (
        tempfile.TemporaryDirectory() as folder,
        _run_minio(minio, folder) if minio else run_emulator("s3", folder) as port,
    ):
        server = Server("s3", f"http://127.0.0.1:{port}")
        server.filesystem().call_s3("create_bucket", Bucket=server.bucket)
        yield server


@pytest.fixture(scope="session")
def s3():
    with run_s3() as server:
        yield server


@pytest.fixture(scope="session")
def gcs():
    with run_emulator("gcs", "") as port:
        server = Server("gs", f"http://127.0.0.1:{port}")
        server.filesystem().mkdir(server.bucket)
        yield server


@contextmanager
def run_azurite(*arguments):
    """Azurite's blob server, with one account and no container. Gives its port."""
    port = free_port()
    command = [AZURITE, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--skipApiVersionCheck", "--disableProductStyleUrl", "--silent"]
    with _running([*command, *arguments], port, {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}):
        yield port


@pytest.fixture(scope="session")
def azure():
    if not AZURITE:
        pytest.skip("TEST_AZURITE is not set. See .ci/azurite.")
    with run_azurite() as port:
        server = Server("abfs", f"http://127.0.0.1:{port}")
        server.filesystem().mkdir(server.bucket)
        yield server


@pytest.fixture(params=["s3", "gcs"])
def remote(request):
    return request.getfixturevalue(request.param)


def pytest_configure(config):
    config.addinivalue_line("markers", "s3: talks to the S3 server, so CI repeats it against MinIO")
    config.addinivalue_line("markers", "azure: talks to Azurite, and skips without TEST_AZURITE")


def pytest_itemcollected(item):
    params = item.callspec.params.values() if hasattr(item, "callspec") else ()
    names = [*getattr(item, "fixturenames", ()), *(value for value in params if isinstance(value, str))]
    for server in ("s3", "azure"):
        if server in names:
            item.add_marker(server)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    for mark, binary in (("s3", MINIO), ("azure", AZURITE)):
        if binary and report.skipped and item.get_closest_marker(mark):
            report.outcome = "failed"
            report.longrepr = f"No test may be skipped against {binary}: {report.longrepr}"
    return report
