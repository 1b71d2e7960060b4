"""Converting Python values between DCP's pickled bytes and Shardkeep's value encoding.

DCP's default planner unpickles whatever it is given, so it is given only bytes that are known to be safe.
"""

import io
import pickle
import tarfile
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

from shardkeep.errors import CheckpointError
from shardkeep.planner.keys import Path, dotted
from shardkeep.state import objects, values
from shardkeep.state.values import Opaque


def inherits(planner: object, default: type, methods: Iterable[str]) -> bool:
    """Whether the planner uses these methods of DCP's `default` planner, and overrides none of them."""
    return all(
        getattr(getattr(planner, name, None), "__func__", None) is getattr(default, name) for name in methods
    )


def from_planner(data: bytes, path: Path, *, allow_pickle: bool) -> bytes:
    """Convert the bytes from `SavePlanner.resolve_data` to Shardkeep's value encoding."""
    if _is_torch_archive(data):
        # Unpickling is safe here, because this same process has just pickled the value.
        value = torch.load(io.BytesIO(data), "cpu", weights_only=False)
    else:
        _require_inert(data, path, allow_pickle)
        value = Opaque(data)
    try:
        return values.encode(value, path, allow_pickle=allow_pickle)
    except CheckpointError as refusal:
        # DCP's planner discards the live objects before a load. An object is therefore stored in plain form
        # only if it can be rebuilt without a live one.
        try:
            objects.Reviver(None).revive(plain := objects.to_plain(value, path))
        except objects.CannotRebuild:
            raise refusal from None
        return values.encode(plain, path, allow_pickle=allow_pickle)


def for_planner(value: Any, path: Path, *, allow_pickle: bool) -> io.BytesIO:
    """Serialize a decoded value for `LoadPlanner.load_bytes`."""
    if type(value) is Opaque:
        _require_inert(value, path, allow_pickle)
        return io.BytesIO(value)
    try:
        value = objects.Reviver(None).revive(value)
    except objects.CannotRebuild as error:
        raise CheckpointError(f"Cannot load {dotted(path)}: it {error}.") from error
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return file


def with_whole_streams(leaves: dict[str, tuple[Path, Any]]) -> dict[str, tuple[Path, Any]]:
    """Join the leaves of each `io.BytesIO` that was flattened as a dict, because DCP has one key for it."""
    forms: dict[Path, dict[Any, Any]] = {
        path[:-1]: {}
        for path, leaf in leaves.values()
        if path[-1] == objects.TYPE and str(leaf).startswith("bytesio ")
    }
    joined = {}
    for key, (path, leaf) in leaves.items():
        if (form := forms.get(path[:-1])) is None:
            joined[key] = path, leaf
        else:
            form[path[-1]] = leaf
            joined[dotted(path[:-1])] = path[:-1], form
    return joined


def _require_inert(data: bytes, path: Path, allow_pickle: bool) -> None:
    """Refuse bytes in any of the three forms that `torch.load` would unpickle."""
    if not allow_pickle and (_is_torch_archive(data) or _is_pickle(data) or _is_tar(data)):
        raise CheckpointError(
            f"A custom planner serializes {dotted(path)} as a pickle, and unpickling can run code. "
            'If you trust it, pass options={"allow_pickle": True} when saving and when loading.'
        )


def _is_torch_archive(data: bytes) -> bool:
    return data.startswith(b"PK\x03\x04") and b".pkl" in data.lower()


def _is_tar(data: bytes) -> bool:
    with suppress(tarfile.TarError), tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        return archive.next() is not None
    return False


def _is_pickle(data: bytes) -> bool:
    try:
        _Sniffer(io.BytesIO(data), encoding="utf-8").load()
    except _Imports:
        return True
    except Exception:
        return False
    return True


class _Imports(Exception):
    pass


class _Sniffer(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise _Imports
