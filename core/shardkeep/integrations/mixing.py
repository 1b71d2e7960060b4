"""Overrides methods of an object that a framework has already built."""

from functools import cache
from typing import Any


def mix_in(target: Any, mixin: type) -> None:
    """Put `mixin` before the class of `target`. That works for any subclass that the user has chosen.

    `mixin` must derive from the framework's base class, or Python refuses to change the object's class.
    """
    if not isinstance(target, mixin):
        target.__class__ = _mixed(mixin, target.__class__)


@cache
def _mixed(mixin: type, base: type) -> type:
    # pickle cannot import a class that is made at run time, and launchers pickle their trainer.
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _new, (mixin, base), self.__getstate__()

    return type(base.__name__, (mixin, base), {"__reduce_ex__": reduce, "__module__": base.__module__})


def _new(mixin: type, base: type) -> object:
    return object.__new__(_mixed(mixin, base))
