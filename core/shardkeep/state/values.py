"""Python values as JSON that keeps their types, and runs no code when it is read.

None, booleans, strings, 64-bit integers, finite floats and lists are themselves. Everything else is
an object with one key, which names the type. Equal values have equal encodings on every rank.
"""

import base64
import collections
import math
import pathlib
import pickle
import struct
from collections.abc import Callable, Hashable
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from shardkeep.engine.memory import DTYPE_NAMES, DTYPES, bytes_as_tensor, host_bytes, to_host
from shardkeep.errors import CheckpointError, CorruptCheckpointError
from shardkeep.planner.keys import OddKey, Part, Path, dotted

_INT64 = range(-(1 << 63), 1 << 63)
_PATHS = {kind.__name__: kind for kind in (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)}
_FACTORIES = {"none": None, **{kind.__name__: kind for kind in (int, float, list, dict, set)}}
_FACTORY_NAMES = {factory: name for name, factory in _FACTORIES.items()}


class Opaque(bytes):
    """A value that somebody else serialized, and that only they can read."""


def encode(value: Any, path: Path, *, allow_pickle: bool) -> bytes:
    """Raises `CheckpointError`, naming the key, for a type that can't be stored."""
    try:
        return msgspec.json.encode(_Encoder(allow_pickle).tree(value))
    except RecursionError:
        raise CheckpointError(
            f"Cannot save {dotted(path)}: it contains itself, or is nested too deeply."
        ) from None
    except _Unsupported as error:
        raise CheckpointError(f"Cannot save {dotted((*path, *error.where))}: {error}") from error.__cause__


def decode(data: bytes, path: Path, *, allow_pickle: bool, allow_opaque: bool = False) -> Any:
    try:
        value = _Decoder(allow_pickle).value(msgspec.json.decode(data))
        if type(value) is Opaque and not allow_opaque:
            raise _Unsupported(
                "it is damaged, or a custom DCP planner serialized it. In that case, load it with that "
                "planner and shardkeep.dcp.StorageReader."
            )
        return value
    except _Unsupported as error:
        raise CheckpointError(f"Cannot load {dotted(path)}: {error}") from error.__cause__
    except (ValueError, TypeError, KeyError, RuntimeError, OverflowError, struct.error) as error:
        raise CorruptCheckpointError(f"The value of {dotted(path)} is malformed: {error!r}.") from error


def to_part(key: Hashable, parent: Path) -> Part:
    """The path part for a dict key."""
    if (type(key) is str and (key.isascii() or _is_utf8(key))) or (type(key) is int and key in _INT64):
        return key
    text = ascii(key)
    return OddKey(encode(key, (*parent, text), allow_pickle=False).decode(), text)


def from_part(part: Part) -> Any:
    """The dict key for a path part."""
    return decode(part.value.encode(), (part,), allow_pickle=False) if isinstance(part, OddKey) else part


class _Unsupported(Exception):
    where: tuple[str, ...] = ()


def _is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _is_plain_tensor(value: Any) -> bool:
    dense = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided
    return dense and value.dtype in DTYPE_NAMES and not value.is_meta and not value.is_nested


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


class _Encoder:
    def __init__(self, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle

    def tree(self, value: Any) -> Any:
        # Exact types only: a subclass would come back as its base.
        kind = type(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            return value if value in _INT64 else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": struct.pack(">d", value).hex()}
        if kind is str:
            return value if _is_utf8(value) else {"str": _base64(value.encode(errors="surrogatepass"))}
        if kind is list:
            return self._items(value)
        if kind in (tuple, torch.Size):
            return {"tuple" if kind is tuple else "size": self._items(value)}
        if kind in (dict, collections.OrderedDict, collections.Counter):
            return {kind.__name__.lower(): self._pairs(value)}
        if kind in (set, frozenset):
            return {kind.__name__: sorted(self._items(value), key=msgspec.json.encode)}
        if kind in (bytes, bytearray):
            return {kind.__name__: _base64(value)}
        return self._rare(value, kind)

    def _rare(self, value: Any, kind: type) -> Any:
        if kind is complex:
            return {"complex": self._items((value.real, value.imag))}
        if kind is range:
            return {"range": self._items((value.start, value.stop, value.step))}
        if kind is collections.deque:
            return {"deque": [self._items(value), value.maxlen]}
        if kind is collections.defaultdict and value.default_factory in _FACTORY_NAMES:
            return {"defaultdict": [_FACTORY_NAMES[value.default_factory], self._pairs(value)]}
        if _PATHS.get(kind.__name__) is kind:
            return {"path": [kind.__name__, self.tree(str(value))]}
        if kind is torch.dtype and str(value).removeprefix("torch.") in DTYPES:
            return {"dtype": str(value).removeprefix("torch.")}
        if kind is torch.device:
            return {"device": str(value)}
        if kind is Opaque:
            return {"opaque": _base64(value)}
        if _is_plain_tensor(value):
            # Only from DCP, where a tuple is one leaf whatever it holds.
            data = bytes(host_bytes(to_host(value.detach(), value.dtype)))
            return {"tensor": [DTYPE_NAMES[value.dtype], list(value.shape), _base64(data)]}
        if isinstance(value, np.dtype) and not value.hasobject:
            return {"numpy_dtype": self.tree(dtype_to_descr(value))}
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            array = np.asarray(value)
            fields = [self.tree(dtype_to_descr(array.dtype)), list(array.shape), _base64(array.tobytes())]
            return {"numpy_array" if kind is np.ndarray else "numpy_scalar": fields}
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        if not self._allow_pickle:
            raise _Unsupported(
                f"values of type {name} are not supported. Convert it, give it state_dict and "
                'load_state_dict, or pass options={"allow_pickle": True} when saving and when loading.'
            )
        try:
            return {"pickle": _base64(pickle.dumps(value, protocol=4))}
        except Exception as error:
            raise _Unsupported(f"its {name} cannot be pickled ({error}).") from error

    def _items(self, values: Any) -> list[Any]:
        trees = []
        try:
            for value in values:
                trees.append(self.tree(value))
        except _Unsupported as error:
            error.where = (str(len(trees)), *error.where)
            raise
        return trees

    def _pairs(self, mapping: Any) -> list[Any]:
        pairs = []
        for key, value in mapping.items():
            try:
                pairs.append([self.tree(key), self.tree(value)])
            except _Unsupported as error:
                error.where = (str(key), *error.where)
                raise
        return pairs


class _Decoder:
    def __init__(self, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle

    def value(self, tree: Any) -> Any:
        if type(tree) is list:
            return [self.value(item) for item in tree]
        if type(tree) is not dict:
            return tree
        [(tag, body)] = tree.items()
        if tag != "pickle":
            return _BUILDERS[tag](self.value(body))
        if not self._allow_pickle:
            raise _Unsupported(
                "it was pickled, and unpickling can run code. If you trust this checkpoint, pass "
                'options={"allow_pickle": True}.'
            )
        try:
            return pickle.loads(_bytes(body))
        except Exception as error:
            raise _Unsupported(f"unpickling failed ({type(error).__name__}: {error}).") from error


def _bytes(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _array(fields: list[Any]) -> Any:
    descr, shape, data = fields
    dtype = descr_to_dtype(descr)
    if not dtype.itemsize:
        return np.empty(shape, dtype)
    # frombuffer refuses dtypes that hold objects, and allocates no more than the data.
    return np.frombuffer(bytearray(_bytes(data)), dtype).reshape(shape)


def _tensor(fields: list[Any]) -> torch.Tensor:
    dtype, shape, data = fields
    flat = bytes_as_tensor(_bytes(data), DTYPES[dtype]) if data else torch.empty(0, dtype=DTYPES[dtype])
    return flat.view(shape).clone()


_BUILDERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda text: int(text, 16),
    "float": lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
    "str": lambda text: _bytes(text).decode(errors="surrogatepass"),
    "complex": lambda parts: complex(*parts),
    "bytes": _bytes,
    "bytearray": lambda text: bytearray(_bytes(text)),
    "tuple": tuple,
    "size": torch.Size,
    "set": set,
    "frozenset": frozenset,
    "range": lambda parts: range(*parts),
    "deque": lambda parts: collections.deque(*parts),
    "dict": dict,
    "ordereddict": collections.OrderedDict,
    "counter": lambda pairs: collections.Counter(dict(pairs)),
    "defaultdict": lambda parts: collections.defaultdict(_FACTORIES[parts[0]], parts[1]),
    "path": lambda parts: _PATHS[parts[0]](parts[1]),
    "dtype": DTYPES.__getitem__,
    "device": torch.device,
    "opaque": lambda text: Opaque(_bytes(text)),
    "tensor": _tensor,
    "numpy_dtype": descr_to_dtype,
    "numpy_array": _array,
    "numpy_scalar": lambda fields: _array(fields)[()],
}
