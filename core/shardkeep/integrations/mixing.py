"""Overrides methods of an object that a framework has already built."""

from functools import cache
from typing import Any

Mixin: Any = object
"""The base of a mixin. It is untyped, because `super()` reaches a class that is known only at run time."""


def mix_in(target: Any, mixin: type) -> None:
    """Put `mixin` before the class of `target`. That works for any subclass that the user has chosen."""
    if not isinstance(target, mixin):
        target.__class__ = _mixed(mixin, target.__class__)


@cache
def _mixed(mixin: type, base: type) -> type:
    # pickle cannot import a class that is made at run time, and launchers pickle their trainer.
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new, (mixin, base), self.__getstate__()

    # Python changes an object's class only to one with the same memory layout, and takes the layout from the
    # first base. So that is an empty subclass of `base`.
    layout = type(base.__name__, (base,), {"__module__": base.__module__})
    members = {"__reduce_ex__": reduce, "__module__": base.__module__}
    return type(base.__name__, (layout, mixin, base), members)


def _new(mixin: type, base: type) -> object:
    return object.__new__(_mixed(mixin, base))
