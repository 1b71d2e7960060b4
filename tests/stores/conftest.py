import uuid
from contextlib import ExitStack, closing

import fsspec
import pytest

from shardkeep.registry.target import resolve
from support.dict_fs import DictFileSystem
from support.proxy import Proxy
from support.servers import run_emulator


@pytest.fixture
def connect():
    """Opens a store as a save does. `timeout` is the call's, of which the store gets a share."""
    with ExitStack() as stack:

        def connect(uri, options=None, *, timeout=30, progress=lambda: None, **more):
            target = resolve(uri, {**(options or {}), **more})
            return stack.enter_context(closing(target.open_store(timeout, progress)))

        yield connect


@pytest.fixture
def proxy(remote):
    with Proxy(remote.endpoint) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def ftp(tmp_path_factory):
    with run_emulator("ftp", tmp_path_factory.mktemp("ftp")) as port:
        yield f"ftp://tester@127.0.0.1:{port}"


@pytest.fixture
def dict_uri():
    fsspec.register_implementation("dict", DictFileSystem, clobber=True)
    yield f"dict://bucket/{uuid.uuid4().hex}"
    DictFileSystem.objects.clear()
