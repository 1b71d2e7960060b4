"""The `s3` and `gs` stores, and any other installed fsspec protocol."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardkeep.backend import Backend, BackendError, Store, StoreBackend, StoreContext, hookimpl

# fsspec also has these protocols, but the schemes belong to other Shardkeep stores, even if those failed to
# load.
_NOT_FSSPEC = {"file", "memory", "hf"}


@contextmanager
def _needing(extra: str, context: StoreContext) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise BackendError(
            f"{context.scheme}:// needs a package that is not installed ({error}). "
            f'Install the extra: pip install "shardkeep[{extra}]".'
        ) from error


def _open_s3(context: StoreContext) -> Store:
    with _needing("s3", context):
        from shardkeep_backends.stores.object_store.s3 import S3Store
    return S3Store(context)


def _open_gcs(context: StoreContext) -> Store:
    with _needing("gcs", context):
        from shardkeep_backends.stores.object_store.gcs import GcsStore
    return GcsStore(context)


def _open_fsspec(context: StoreContext) -> Store:
    from shardkeep_backends.stores.object_store.generic import FsspecStore

    return FsspecStore(context)


def _known_to_fsspec(scheme: str) -> bool:
    import fsspec

    return scheme not in _NOT_FSSPEC and (scheme in fsspec.registry or scheme in fsspec.available_protocols())


@hookimpl
def shardkeep_backends() -> list[Backend]:
    return [
        StoreBackend(["s3", "s3a"], _open_s3),
        StoreBackend(["gs", "gcs"], _open_gcs),
        StoreBackend([], _open_fsspec, accepts=_known_to_fsspec),
    ]
