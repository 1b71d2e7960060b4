"""The S3, GCS and Azure stores, and any other installed fsspec protocol."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata

from shardkeep.backend import Backend, BackendError, Store, StoreBackend, StoreContext, hookimpl

# fsspec also has these protocols, but the schemes belong to other Shardkeep stores, even if those failed to
# load.
_NOT_FSSPEC = {"file", "memory", "hf"}
_AZURE = {"abfs", "abfss", "az"}

_OLDEST = {
    "s3": {"s3fs": "2025.3", "aiobotocore": "2.19"},
    "gcs": {"gcsfs": "2025.3", "aiohttp": "3.10"},
    "azure": {"adlfs": "2024.12", "azure-storage-blob": "12.17", "aiohttp": "3.10"},
}
"""For each extra, the oldest clients that work. An older one may store a checkpoint and then fail to read it.

pip checks the versions only if the extra is installed, and users often have the clients already.
"""


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


@contextmanager
def _needing(extra: str, context: StoreContext) -> Iterator[None]:
    advice = f'Install the extra: pip install "shardkeep[{extra}]".'
    try:
        for package, oldest in _OLDEST[extra].items():
            if _release(found := metadata.version(package)) < _release(oldest):
                raise BackendError(
                    f"{context.scheme}:// needs {package} {oldest} or later, and {found} is installed. "
                    + advice
                )
        yield
    except ImportError as error:
        raise BackendError(
            f"{context.scheme}:// needs a package that is not installed ({error}). {advice}"
        ) from error


def _open_s3(context: StoreContext) -> Store:
    with _needing("s3", context):
        from shardkeep_backends.stores.object_store.s3 import S3Store
    return S3Store(context)


def _open_gcs(context: StoreContext) -> Store:
    with _needing("gcs", context):
        from shardkeep_backends.stores.object_store.gcs import GcsStore
    return GcsStore(context)


def _open_azure(context: StoreContext) -> Store:
    with _needing("azure", context):
        from shardkeep_backends.stores.object_store.azure import AzureStore
    return AzureStore(context)


def _open_fsspec(context: StoreContext) -> Store:
    import fsspec

    # Azure's schemes are served from this fallback, so that a plugin or another fsspec client may take them.
    registered = fsspec.registry.get(context.scheme)
    if context.scheme in _AZURE and (registered is None or registered.__module__.startswith("adlfs.")):
        return _open_azure(context)

    from shardkeep_backends.stores.object_store.generic import FsspecStore

    return FsspecStore(context)


def _known_to_fsspec(scheme: str) -> bool:
    import fsspec

    return scheme not in _NOT_FSSPEC and scheme in {*_AZURE, *fsspec.registry, *fsspec.available_protocols()}


@hookimpl
def shardkeep_backends() -> list[Backend]:
    return [
        StoreBackend(["s3", "s3a"], _open_s3),
        StoreBackend(["gs", "gcs"], _open_gcs),
        StoreBackend([], _open_fsspec, accepts=_known_to_fsspec),
    ]
