"""Converts dataclasses, enums, generators and similar objects to plain dicts, and back, without pickle.

An object's *plain form* is a dict of its contents, with one more key, `TYPE`, that says what it was. A load
takes the class from the live state, or from torch's safe globals. It never imports a name that was saved.
"""

import argparse
import collections
import copy
import dataclasses
import enum
import io
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from operator import is_
from typing import Any

import torch

from shardkeep.errors import CheckpointError
from shardkeep.interfaces.plugin import Codec
from shardkeep.planner.keys import Path, dotted
from shardkeep.registry.plugins import registry
from shardkeep.state import values

TYPE = "__shardkeep_type__"
"""The key of a plain form whose value is a kind of object, a space, and the name of the class or codec."""
_STATE = "__state__"
"""The only other key in the plain form of a record with its own `__getstate__` or `__setstate__`."""
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
_SCALARS = frozenset({int, float, str, bool, bytes, type(None)})
_DICTS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)


class CannotRebuild(Exception):
    """A saved object cannot be built in this process. The message is a phrase that follows its key."""


def type_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def is_record(live: Any) -> bool:
    """Whether this is a dataclass instance or a namespace: an object that is just its attributes."""
    if isinstance(live, _NAMESPACES):
        return True
    return hasattr(type(live), "__dataclass_fields__") and not isinstance(live, (Mapping, *_COLLECTIONS))


def is_mutable_record(live: Any) -> bool:
    return is_record(live) and not getattr(getattr(live, "__dataclass_params__", None), "frozen", False)


def attributes(record: Any) -> dict[str, Any]:
    """Return a record's fields, and the other attributes that were set on it."""
    fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    declared = {field.name: getattr(record, field.name) for field in fields if hasattr(record, field.name)}
    return declared | getattr(record, "__dict__", {})


def record_form(record: Any) -> dict[str, Any]:
    """Return the plain form of a record. Its attributes are not converted."""
    cls = type(record)
    custom = _overrides(cls, "__getstate__") or _overrides(cls, "__setstate__")
    return {TYPE: f"record {type_name(cls)}"} | (
        {_STATE: record.__getstate__()} if custom else attributes(record)
    )


def _overrides(cls: type, method: str) -> bool:
    # `dataclass(frozen=True, slots=True)` adds both methods, only to list the fields.
    return getattr(getattr(cls, method, None), "__module__", "dataclasses") != "dataclasses"


def build_record(cls: type[Any], form: Mapping[str, Any], live: Any = None) -> Any:
    """Build a record from its plain form as pickle would, without calling `__init__` or `__post_init__`.

    A field that the class has gained since the save takes its value from `live`, or else its default.
    """
    record: Any = cls.__new__(cls)  # type: ignore[call-overload]
    if _STATE in form and _overrides(cls, "__setstate__"):
        record.__setstate__(form[_STATE])
        return record
    saved = form[_STATE] or {} if _STATE in form else {k: item for k, item in form.items() if k != TYPE}
    fields = {field.name: field for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else {}
    for name, item in saved.items():
        if name in fields:
            object.__setattr__(record, name, item)
        elif hasattr(record, "__dict__"):
            vars(record)[name] = item
        else:
            raise CannotRebuild(f"was saved with the field {name}, which {cls.__name__} does not have")
    for name, field in fields.items():
        if name in saved:
            continue
        if type(live) is cls and hasattr(live, name):
            object.__setattr__(record, name, getattr(live, name))
        elif field.default is not dataclasses.MISSING:
            object.__setattr__(record, name, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(record, name, field.default_factory())
        elif field.init and _STATE not in form:
            raise CannotRebuild(f"was saved without the field {name}, which has no default in {cls.__name__}")
    return record


def encode(value: Any, path: Path, *, allow_pickle: bool) -> bytes:
    """Like `values.encode`, but a value that it refuses is tried again with its objects in plain form."""
    with suppress(CheckpointError):
        return values.encode(value, path, allow_pickle=allow_pickle)
    return values.encode(to_plain(value, path), path, allow_pickle=allow_pickle)


def to_plain(value: Any, path: Path, *, is_key: bool = False) -> Any:
    """Return a copy of `value` with its objects in plain form, and any other value unchanged.

    In a dict key or a set, a plain form is the tuple of the dict's items, since it must be hashable.
    """
    try:
        return _to_plain(value, is_key)
    except RecursionError:
        raise CheckpointError(
            f"Cannot save {dotted(path)}: it contains itself, or is nested too deeply."
        ) from None
    except TypeError as error:
        raise CheckpointError(f"Cannot save {dotted(path)}: {error}.") from error


def _to_plain(value: Any, is_key: bool) -> Any:
    cls = type(value)
    if cls in _SCALARS:
        return value
    if cls in _DICTS:
        plain = copy.copy(value)
        plain.clear()
        for key, item in value.items():
            plain[_to_plain(key, True)] = _to_plain(item, is_key)
    elif cls in _COLLECTIONS:
        plain = _like(value, [_to_plain(item, is_key or cls in (set, frozenset)) for item in value])
    elif form := _form_of(value):
        plain = {key: _to_plain(item, is_key) for key, item in form.items()}
        return tuple(plain.items()) if is_key else plain
    else:
        return value
    if len(plain) < len(value):
        raise TypeError("two of its keys differ only in their identity")
    return plain


def _like(collection: Any, items: list[Any]) -> Any:
    if isinstance(collection, collections.deque):
        return collections.deque(items, collection.maxlen)
    return type(collection)(items)


def _form_of(value: Any) -> dict[str, Any] | None:
    name = type_name(cls := type(value))
    for codec in registry().provided(Codec):
        if codec.type in (cls, name):
            return {TYPE: f"codec {registry().codec(codec.name).name}", "state": codec.encode(value)}
    if cls is io.BytesIO:
        return {TYPE: f"bytesio {name}", "data": value.getvalue(), "position": value.tell()}
    if cls is torch.Generator:
        state = value.get_state().numpy().tobytes()
        return {TYPE: f"generator {name}", "device": value.device.type, "state": state}
    if isinstance(value, enum.Flag):
        return {TYPE: f"enum {name}", "value": value.value}
    if isinstance(value, enum.Enum):
        return {TYPE: f"enum {name}", "name": value.name}
    if _is_named_tuple(cls):
        return {TYPE: f"namedtuple {name}"} | dict(zip(value._fields, value, strict=True))
    return record_form(value) if is_record(value) else None


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_make")


_IS_KIND: dict[str, Callable[[type], bool]] = {
    "enum": lambda cls: issubclass(cls, enum.Enum),
    "namedtuple": _is_named_tuple,
    "record": lambda cls: dataclasses.is_dataclass(cls) or issubclass(cls, _NAMESPACES),
    "tensor": lambda cls: issubclass(cls, torch.Tensor) and hasattr(cls, "__tensor_unflatten__"),
}


class Reviver:
    """Turns plain forms back into objects, with the classes that it finds in `live`.

    Unless `strict`, a form that cannot be turned back stays a dict.
    """

    def __init__(self, live: Any, *, strict: bool = True) -> None:
        self._live = live
        self._strict = strict
        self._seen: dict[int, tuple[Any, Any]] = {}

    def revive(self, saved: Any) -> Any:
        """Return `saved` with objects for its plain forms. Raises `CannotRebuild`."""
        return self._revive(saved, self._live)

    def find_class(self, kind: str, name: str, live: Any = None) -> type[Any]:
        """Return the class that was saved as `name`. A live class may have moved to another module."""
        declared = [
            item[0] if isinstance(item, tuple) else item for item in torch.serialization.get_safe_globals()
        ]
        known = [cls for cls in (*declared, *_NAMESPACES) if isinstance(cls, type) and type_name(cls) == name]
        alike = [cls for cls in (type(live), *self._classes) if cls.__name__ == name.rpartition(".")[2]]
        for cls in sorted([*alike, *known], key=lambda cls: type_name(cls) != name):
            if _IS_KIND[kind](cls):
                return cls
        raise CannotRebuild(
            f"holds a {name}, and the live state has none there to give the class: put one there, or pass "
            "the class to torch.serialization.add_safe_globals"
        )

    @cached_property
    def _classes(self) -> list[type]:
        return list(dict.fromkeys(_classes_in(self._live, {})))

    def _revive(self, saved: Any, live: Any) -> Any:
        if type(saved) not in _DICTS and type(saved) not in _COLLECTIONS:
            return saved
        # An unpickled container may occur twice, or inside itself.
        if id(saved) not in self._seen:
            self._seen[id(saved)] = saved, saved
            self._seen[id(saved)] = saved, self._revive_container(saved, live)
        return self._seen[id(saved)][1]

    def _revive_container(self, saved: Any, live: Any) -> Any:
        """Return the object for a plain form, a copy of a container that holds one, or else `saved`."""
        if _is_key_form(saved):
            built = self._revive(dict(saved), live)
            return saved if type(built) is dict else built
        models = _items_of(live)
        if type(saved) in _COLLECTIONS:
            items = [self._revive(item, models.get(index)) for index, item in enumerate(saved)]
            return saved if all(map(is_, items, saved)) else _like(saved, items)
        keys = [self._revive(key, None) for key in saved]
        items = [self._revive(item, models.get(key)) for key, item in zip(keys, saved.values(), strict=True)]
        if not (all(map(is_, keys, saved)) and all(map(is_, items, saved.values()))):
            saved = copy.copy(saved)
            saved.clear()
            for key, item in zip(keys, items, strict=True):
                saved[key] = item
        return self._build(saved, live) if type(saved.get(TYPE)) is str else saved

    def _build(self, form: dict[str, Any], live: Any) -> Any:
        kind, _, name = form[TYPE].partition(" ")
        try:
            return self._build_kind(kind, name, form, live)
        except Exception as error:
            if not self._strict:
                return form
            if isinstance(error, CannotRebuild):
                raise
            raise CannotRebuild(
                f"holds a {name} that cannot be built ({type(error).__name__}: {error})"
            ) from error

    def _build_kind(self, kind: str, name: str, form: dict[str, Any], live: Any) -> Any:
        if kind == "codec":
            return registry().codec(name).decode(form["state"])
        if kind == "bytesio":
            stream = io.BytesIO(form["data"])
            stream.seek(form["position"])
            return stream
        if kind == "generator":
            same = isinstance(live, torch.Generator) and live.device.type == form["device"]
            generator = torch.Generator(live.device if same else form["device"])
            return generator.set_state(torch.frombuffer(bytearray(form["state"]), dtype=torch.uint8))
        if kind not in ("enum", "namedtuple", "record"):
            raise CannotRebuild(f"holds a kind of object, {kind}, that needs a newer Shardkeep")
        cls = self.find_class(kind, name, live)
        if kind == "enum":
            return cls[form["name"]] if "name" in form else cls(form["value"])
        if kind == "record":
            return build_record(cls, form, live)
        fields = cls._field_defaults | {field: item for field, item in form.items() if field != TYPE}
        if fields.keys() != set(cls._fields):
            raise CannotRebuild(f"was saved with other fields than {cls.__name__} has")
        return cls._make(fields[field] for field in cls._fields)


def _is_key_form(saved: Any) -> bool:
    """Whether this is a plain form that `to_plain` made a tuple of pairs."""
    if (
        type(saved) is not tuple
        or not saved
        or any(type(pair) is not tuple or len(pair) != 2 for pair in saved)
    ):
        return False
    return all(type(key) is str for key, _ in saved) and saved[0][0] == TYPE


def _items_of(live: Any) -> Mapping[Any, Any]:
    """Return what a live container or record holds, by key, index and field name."""
    if isinstance(live, Mapping):
        return dict(live)
    if isinstance(live, _COLLECTIONS):
        return dict(enumerate(live)) | dict(zip(getattr(live, "_fields", ()), live, strict=False))
    return attributes(live) if is_record(live) else {}


def _classes_in(live: Any, seen: dict[int, Any]) -> Iterator[type]:
    """Yield the classes of the objects in `live`, and those that the annotations of their fields name."""
    if type(live) in _SCALARS or id(live) in seen:
        return
    seen[id(live)] = live
    below: list[Any] = [*typing.get_args(live)]
    if isinstance(live, type) and not below:
        yield live
        if dataclasses.is_dataclass(live) or _is_named_tuple(live):
            # An annotation may name something that exists only for type checkers.
            with suppress(NameError, TypeError):
                below += typing.get_type_hints(live).values()
    elif not below:
        below = [type(live), *(part for pair in _items_of(live).items() for part in pair)]
    for item in below:
        yield from _classes_in(item, seen)


def update_in_place(live: Any, saved: Any, updated: set[int]) -> Any:
    """Give the generators and mutable records in `live` the contents of their counterparts in `saved`.

    Return `saved` with those live objects in place of its own, so that other references to them see what was
    loaded. An object whose `id` is in `updated` has been given other contents already, and is left alone.
    """
    cls = type(saved)
    if cls in _SCALARS or cls is not type(live) or live is saved or id(live) in updated:
        return saved
    if cls is torch.Generator and live.device.type == saved.device.type:
        updated.add(id(live))
        return live.set_state(saved.get_state())
    if is_record(live):
        updated.add(id(live))
        target, before = live if is_mutable_record(live) else saved, attributes(live)
        for name, item in attributes(saved).items():
            item = update_in_place(before.get(name), item, updated)
            if name in getattr(saved, "__dict__", ()):
                vars(target)[name] = item
            else:
                object.__setattr__(target, name, item)
        return target
    if cls in (*_DICTS, list, collections.deque):
        updated.add(id(live))
        before = dict(_items_of(live))
        for key, item in _items_of(saved).items():
            if type(item) not in _SCALARS:
                saved[key] = update_in_place(before.get(key), item, updated)
    elif (cls is tuple or _is_named_tuple(cls)) and len(live) == len(saved):
        items = [update_in_place(old, new, updated) for old, new in zip(live, saved, strict=True)]
        return getattr(cls, "_make", tuple)(items)
    return saved
