"""The `zstd` layer: lossless compression that suits floating-point tensors."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from shardkeep.backend import Backend, BackendError, BlockLayer, BlockLayerBackend, hookimpl


def _open(options: Mapping[str, Any]) -> BlockLayer:
    if find_spec("zstandard") is None:
        raise BackendError('The zstd layer needs the package zstandard. Run: pip install "shardkeep[zstd]"')
    from shardkeep_backends.layers.zstd.planes import ZstdLayer

    return ZstdLayer()


@hookimpl
def shardkeep_backends() -> list[Backend]:
    return [BlockLayerBackend("zstd", _open)]
