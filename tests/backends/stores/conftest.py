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


@pytest.fixture(scope="session")
def proxy_to():
    """A server's proxy, with nothing recorded or injected. It is shared, since each port needs a client."""
    proxies = {}
    with ExitStack() as stack:

        def proxy_to(server):
            if server not in proxies:
                proxies[server] = stack.enter_context(Proxy(server.endpoint))
            proxies[server].requests.clear()
            proxies[server].faults.clear()
            return proxies[server]

        yield proxy_to


@pytest.fixture
def proxy(remote, proxy_to):
    return proxy_to(remote)


@pytest.fixture(scope="session")
def ftp(tmp_path_factory):
    with run_emulator("ftp", tmp_path_factory.mktemp("ftp")) as port:
        yield f"ftp://tester@127.0.0.1:{port}"


@pytest.fixture
def dict_uri():
    fsspec.register_implementation("dict", DictFileSystem, clobber=True)
    yield f"dict://bucket/{uuid.uuid4().hex}"
    DictFileSystem.objects.clear()
