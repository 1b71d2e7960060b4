"""Registering a plugin at run time, without installing it: in a script, a notebook or a test."""

from collections.abc import Callable
from typing import Self


class Registration:
    """A plugin that was registered in this process. As a context manager, it unregisters on exit."""

    def __init__(self, remove: Callable[[], None]) -> None:
        self._remove = remove

    def remove(self) -> None:
        """Unregister the plugin. Operations that have already started keep using its backends."""
        self._remove()
        self._remove = lambda: None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def register_plugin(plugin: object, name: str | None = None) -> Registration:
    """Add a plugin to this process: a module or object with hooks, or a list of declarations.

    `name` identifies the plugin in messages. The plugin is validated like an installed one, and a failed
    check raises `BackendError`.
    """
    from shardkeep.registry.plugins import registry

    plugins = registry()
    registered = plugins.register(plugin, name)
    return Registration(lambda: plugins.unregister(registered))
