"""Encodes Python values as JSON that keeps their types. Decoding runs no code unless pickling is allowed.

None, booleans, strings, 64-bit integers, finite floats and lists are plain JSON. Anything else is an object
with one key, which names the type. Equal values have equal encodings on every rank.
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

from shardkeep.errors import CheckpointError, CorruptCheckpointError
from shardkeep.planner.keys import OddKey, Part, Path, dotted
from shardkeep.planner.limits import MAX_DEPTH
from shardkeep.tensors.memory import DTYPE_NAMES, DTYPES, bytes_as_tensor, host_bytes, to_host

_INT64 = range(-(1 << 63), 1 << 63)
_PATHS = {kind.__name__: kind for kind in (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)}
_FACTORIES = {"none": None, **{kind.__name__: kind for kind in (int, float, list, dict, set)}}
_FACTORY_NAMES = {factory: name for name, factory in _FACTORIES.items()}
_VALUE_DTYPES = DTYPES | {n: getattr(torch, n) for n in ("qint8", "quint8", "qint32", "quint4x2", "quint2x4")}


class Opaque(bytes):
    """Bytes that a custom DCP planner serialized, and that only that planner can decode."""


def encode(value: Any, path: Path, *, allow_pickle: bool) -> bytes:
    """Encode a value. For a type that cannot be stored, raise `CheckpointError` naming `path`."""
    try:
        return msgspec.json.encode(_ValueEncoder(allow_pickle).tree(value))
    except RecursionError:
        raise CheckpointError(
            f"Cannot save {dotted(path)}: it contains itself, or is nested too deeply "
            f"(the limit is {MAX_DEPTH} levels)."
        ) from None
    except _Unsupported as error:
        raise CheckpointError(f"Cannot save {dotted((*path, *error.where))}: {error}") from error.__cause__


def decode(data: bytes, path: Path, *, allow_pickle: bool, allow_opaque: bool = False) -> Any:
    """Decode the output of `encode`. For malformed data, raise `CorruptCheckpointError` naming `path`."""
    try:
        value = _ValueDecoder(allow_pickle).value(msgspec.json.decode(data))
        if type(value) is Opaque and not allow_opaque:
            raise _Unsupported(
                "it is damaged, or a custom DCP planner serialized it. In that case, load it with that "
                "planner and shardkeep.dcp.StorageReader."
            )
        return value
    except _Unsupported as error:
        raise CheckpointError(f"Cannot load {dotted(path)}: {error}") from error.__cause__
    except MemoryError:
        raise
    except Exception as error:
        # NumPy and torch raise many types of exception for malformed data.
        reason = f"{type(error).__name__}: {str(error)[:200]}"
        raise CorruptCheckpointError(f"The value of {dotted(path)} is malformed ({reason}).") from error


def to_part(key: Hashable, parent: Path) -> Part:
    """Convert a dict key to a path part: itself if it is a string or a 64-bit integer, else an `OddKey`."""
    if (type(key) is str and (key.isascii() or _is_utf8(key))) or (type(key) is int and key in _INT64):
        return key
    text = ascii(key)
    return OddKey(encode(key, (*parent, text), allow_pickle=False).decode(), text)


def from_part(part: Part) -> Any:
    """Convert a path part back to the dict key."""
    if not isinstance(part, OddKey):
        return part
    key = decode(part.value.encode(), (part,), allow_pickle=False)
    try:
        hash(key)
    except TypeError:
        raise CorruptCheckpointError(f"The key {part} is malformed: no dict can have it.") from None
    return key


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


class _ValueEncoder:
    def __init__(self, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle
        self._depth = 0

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
        if kind is torch.dtype and str(value).removeprefix("torch.") in _VALUE_DTYPES:
            return {"dtype": str(value).removeprefix("torch.")}
        if kind is torch.device:
            return {"device": str(value)}
        if kind is Opaque:
            return {"opaque": _base64(value)}
        if _is_plain_tensor(value):
            # A tensor is inside a value only in DCP checkpoints, where a tuple is one leaf whatever it holds.
            data = bytes(host_bytes(to_host(value.detach(), value.dtype)))
            return {"tensor": [DTYPE_NAMES[value.dtype], list(value.shape), _base64(data)]}
        if isinstance(value, np.dtype) and not value.hasobject:
            return {"numpy_dtype": self._descr(value)}
        if (kind is np.ndarray or isinstance(value, np.generic)) and not value.dtype.hasobject:
            array = np.asarray(value)
            fields = [self._descr(array.dtype), list(array.shape), _base64(array.tobytes())]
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

    def _descr(self, dtype: "np.dtype[Any]") -> Any:
        try:
            return self.tree(_plain(dtype_to_descr(dtype)))
        except (TypeError, ValueError) as error:
            raise _Unsupported(f"NumPy's dtype {dtype} has no plain description.") from error

    def _items(self, values: Any) -> list[Any]:
        trees = []
        self._descend()
        try:
            for value in values:
                trees.append(self.tree(value))
        except _Unsupported as error:
            error.where = (str(len(trees)), *error.where)
            raise
        self._depth -= 1
        return trees

    def _pairs(self, mapping: Any) -> list[Any]:
        pairs = []
        self._descend()
        for key, value in mapping.items():
            try:
                pairs.append([self.tree(key), self.tree(value)])
            except _Unsupported as error:
                error.where = (str(key), *error.where)
                raise
        self._depth -= 1
        return pairs

    def _descend(self) -> None:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise RecursionError


class _ValueDecoder:
    def __init__(self, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle

    def value(self, tree: Any, depth: int = 0) -> Any:
        if type(tree) is list:
            return self._items(tree, depth)
        if type(tree) is not dict:
            return tree
        [(tag, body)] = tree.items()
        # Check each body's JSON type against its tag. Otherwise a few bytes could describe a tuple built from
        # a huge range.
        if tag in _OF_ITEMS:
            return _OF_ITEMS[tag](self._items(body, depth))
        if tag in _OF_PAIRS:
            return _OF_PAIRS[tag](self._pairs(body, depth))
        if tag in _OF_TEXT:
            return _OF_TEXT[tag](_typed(body, str))
        if tag == "deque":
            items, limit = _typed(body, list)
            return collections.deque(self._items(items, depth), limit)
        if tag == "defaultdict":
            factory, pairs = _typed(body, list)
            return collections.defaultdict(_FACTORIES[factory], self._pairs(pairs, depth))
        if tag == "path":
            kind, text = _typed(body, list)
            return _PATHS[kind](_typed(self.value(text, depth), str))
        if tag == "tensor":
            return _tensor(*_typed(body, list))
        if tag == "numpy_dtype":
            return self._dtype(body, depth)
        if tag in ("numpy_array", "numpy_scalar"):
            descr, shape, data = _typed(body, list)
            array = _array(self._dtype(descr, depth), shape, data)
            return array if tag == "numpy_array" else array[()]
        if tag != "pickle":
            raise ValueError(f"the type {tag!r} is unknown")
        return self._unpickled(body)

    def _items(self, trees: Any, depth: int) -> list[Any]:
        return [self.value(tree, depth + 1) for tree in _level(trees, depth)]

    def _pairs(self, trees: Any, depth: int) -> dict[Any, Any]:
        pairs = (_typed(pair, list) for pair in _level(trees, depth))
        return {self.value(key, depth + 1): self.value(value, depth + 1) for key, value in pairs}

    def _dtype(self, descr: Any, depth: int) -> "np.dtype[Any]":
        dtype = descr_to_dtype(_plain(self.value(descr, depth)))
        if dtype.hasobject:
            raise ValueError("its dtype holds objects")
        return dtype

    def _unpickled(self, body: str) -> Any:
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


def _typed(tree: Any, kind: type) -> Any:
    if type(tree) is not kind:
        raise TypeError(f"a {type(tree).__name__} stands where a {kind.__name__} should")
    return tree


def _level(trees: Any, depth: int) -> Any:
    if depth >= MAX_DEPTH:
        raise ValueError(f"it is nested too deeply: the limit is {MAX_DEPTH} levels")
    return _typed(trees, list)


def _plain(descr: Any) -> Any:
    """Return a NumPy dtype description after checking that it holds only lists, tuples, strings and ints.

    NumPy iterates over the description, so a huge `range` inside it could exhaust memory.
    """
    if type(descr) in (list, tuple):
        return type(descr)(map(_plain, descr))
    return descr if type(descr) is int else _typed(descr, str)


def _array(dtype: "np.dtype[Any]", shape: list[int], data: str) -> Any:
    # Build the array over the decoded bytes, so that a huge claimed shape allocates nothing.
    buffer = bytearray(_bytes(data))
    array = np.ndarray(_typed(shape, list), dtype, buffer)
    if array.nbytes != len(buffer) or list(array.shape) != shape:
        raise ValueError("its data does not fit its shape")
    return array


def _tensor(dtype: str, shape: list[int], data: str) -> torch.Tensor:
    flat = bytes_as_tensor(_bytes(data), DTYPES[dtype]) if data else torch.empty(0, dtype=DTYPES[dtype])
    return flat.view(_typed(shape, list)).clone()


_OF_TEXT: dict[str, Callable[[str], Any]] = {
    "int": lambda text: int(text, 16),
    "float": lambda text: struct.unpack(">d", bytes.fromhex(text))[0],
    "str": lambda text: _bytes(text).decode(errors="surrogatepass"),
    "bytes": _bytes,
    "bytearray": lambda text: bytearray(_bytes(text)),
    "dtype": _VALUE_DTYPES.__getitem__,
    "device": torch.device,
    "opaque": lambda text: Opaque(_bytes(text)),
}
_OF_ITEMS: dict[str, Callable[[list[Any]], Any]] = {
    "tuple": tuple,
    "size": torch.Size,
    "set": set,
    "frozenset": frozenset,
    "complex": lambda parts: complex(*parts),
    "range": lambda parts: range(*parts),
}
_OF_PAIRS: dict[str, Callable[[dict[Any, Any]], Any]] = {
    "dict": lambda items: items,
    "ordereddict": collections.OrderedDict,
    "counter": collections.Counter,
}
