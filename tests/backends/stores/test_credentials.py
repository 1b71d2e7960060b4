"""Credentials that are missing, replaced, or briefly unavailable. The token services are local mocks."""

import json
import time

import pytest

from shardkeep.backend import BackendError
from support.proxy import FOREVER, Proxy
from support.servers import KEY, SECRET


@pytest.fixture
def tokens():
    """A token service that gives only the replies injected into it."""
    with Proxy("http://127.0.0.1:0") as service:
        yield service


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("shardkeep_backends.stores.object_store.retry.FIRST_CONTACT_SECONDS", 0.1)


def test_s3_without_credentials_is_a_denial(connect, s3, monkeypatch, impatient):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    with pytest.raises(BackendError, match=r"denied.*Unable to locate credentials"):
        connect(s3.uri(), storage_options={"endpoint_url": s3.endpoint}, timeout=600).stat("a")


def test_s3_waits_for_a_busy_metadata_service_and_then_keeps_its_client(connect, s3, tokens, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID", raising=False)
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", tokens.endpoint)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": "", "Expiration": "2999-01-01T00:00:00Z"}
    busy = tokens.inject(503, "^GET")
    tokens.inject(200, "/role$", body=json.dumps(keys).encode(), times=FOREVER)
    tokens.inject(200, body=b"role", times=FOREVER)
    uri, options = s3.uri(), {"endpoint_url": s3.endpoint}
    connect(uri, storage_options=options, timeout=120).put("a", [b"x"])
    assert busy.hits == len(tokens.seen("/role$")) == 1

    monotonic = time.monotonic
    with monkeypatch.context() as a_day_later:
        a_day_later.setattr(time, "monotonic", lambda: monotonic() + 86400)
        store = connect(uri, storage_options=options)
    assert store.read("a", limit=1) == b"x"
    assert len(tokens.seen("/role$")) == 1


@pytest.mark.parametrize("call", ["put", "stat"])
def test_s3_reads_its_credentials_file_again_when_they_expire(connect, s3, tmp_path, monkeypatch, call):
    def write_credentials(key):
        (tmp_path / "keys").write_text(f"[job]\naws_access_key_id={key}\naws_secret_access_key={SECRET}\n")

    uri = s3.uri()
    connect(uri, s3.options).put("a", [b"x"])
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    with Proxy(s3.endpoint) as proxy:
        store = connect(uri, storage_options={"endpoint_url": proxy.endpoint, "profile": "job"})
        write_credentials("old-key")
        proxy.inject(204)
        proxy.inject(
            400,
            body=b"<Error><Code>ExpiredToken</Code></Error>",
            times=FOREVER,
            when=lambda request: "old-key" in request.headers["authorization"],
        )
        store.requests.call(lambda state: store.remove_one("absent", state))
        write_credentials(KEY)
        if call == "put":
            store.put("a", [b"y"])
        assert store.stat("a").size == 1
    assert "old-key" in proxy.requests[1].headers["authorization"]
    assert KEY in proxy.requests[-1].headers["authorization"]


def google_login(tokens):
    from google.oauth2.credentials import Credentials

    return Credentials(None, "refresh", token_uri=tokens.endpoint, client_id="id", client_secret="secret")


def test_gcs_waits_for_a_token_service_and_repeats_a_rejected_token(connect, gcs, proxy_to, tokens):
    proxy = proxy_to(gcs)
    faults = [tokens.inject("reset"), proxy.inject(401, body=b"Invalid Credentials", times=3)]
    tokens.inject(200, body=b'{"access_token": "fresh", "expires_in": 3600}', times=FOREVER)
    options = {"endpoint_url": proxy.endpoint, "token": google_login(tokens)}
    connect(gcs.uri(), storage_options=options).put("a", [b"x"])
    assert [fault.hits for fault in faults] == [1, 3]
    assert proxy.requests[-1].headers["authorization"] == "Bearer fresh"


def test_gcs_gives_up_on_a_revoked_login(connect, gcs, tokens):
    tokens.inject(400, body=b'{"error": "invalid_grant"}', times=FOREVER)
    options = {"endpoint_url": gcs.endpoint, "token": google_login(tokens)}
    with pytest.raises(BackendError, match="access was denied"):
        connect(gcs.uri(), storage_options=options).put("a", [b"x"])
    assert len(tokens.requests) == 2


def test_a_client_that_cannot_fetch_credentials_when_it_is_created_gets_another_try(
    connect, gcs, monkeypatch
):
    from gcsfs.credentials import GoogleCredentials
    from google.auth.exceptions import TransportError

    real, failures = GoogleCredentials.connect, [TransportError("busy")]

    def flaky(self, method=None):
        if failures:
            raise ValueError("Invalid gcloud credentials") from failures.pop()
        real(self, method)

    monkeypatch.setattr(GoogleCredentials, "connect", flaky)
    assert connect(gcs.uri(), storage_options={**gcs.storage_options, "project": "new"}).stat("a") is None
    assert not failures
