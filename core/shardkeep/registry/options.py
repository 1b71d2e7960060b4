"""Declares the core options, and checks a call's options against those declared."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shardkeep.errors import CheckpointError, nearest
from shardkeep.interfaces.plugin import Option, parse_count, parse_flag, parse_seconds, parse_size, parse_text
from shardkeep.planner.dtypes import FLOATS

MIN_BUDGET = 16 << 20


def _parse_budget(value: Any) -> int:
    size = parse_size(value)
    if size < MIN_BUDGET:
        raise ValueError("16 MiB or more")
    return size


def parse_on_resize(value: Any) -> Any:
    if not callable(value) and value not in ("keep", "first"):
        raise ValueError('"keep", "first", or a function of (saved values, rank, world size)')
    return value


def _parse_dtype(value: Any) -> str:
    name = str(value).removeprefix("torch.")
    if name not in FLOATS:
        raise ValueError(f"one of {', '.join(sorted(FLOATS))}")
    return name


def _parse_globs(value: Any) -> tuple[str, ...]:
    globs = value if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(glob, str) and glob for glob in globs):
        raise ValueError('a key or a glob, such as "*.norm.weight", or a list of them')
    return tuple(globs)


def _parse_path(value: Any) -> str:
    return parse_text(os.fspath(value) if isinstance(value, os.PathLike) else value)


def _parse_mapping(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise ValueError("a mapping")
    return dict(value)


def _one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if value not in choices:
            raise ValueError(" or ".join(f'"{choice}"' for choice in choices))
        return str(value)

    return parse


CORE_OPTIONS = (
    Option("memory_budget", _parse_budget, 256 << 20, "Extra memory that a rank may use for I/O."),
    Option("threads", parse_count, None, "I/O threads of a rank. By default the store chooses."),
    Option("verify", parse_flag, True, "Check the checksums of what is read."),
    Option("compare_copies", parse_flag, True, "Compare what several ranks hold under one key."),
    Option("exchange", parse_flag, True, "Replicas share the reading, and send each other the rest."),
    Option("allow_pickle", parse_flag, False, "Pickle values of other types. Needed to save and to load."),
    Option("on_resize", parse_on_resize, None, "How per-rank state loads on another world size."),
    Option("strict_keys", parse_flag, False, "A load must use every saved key, and every item of rename."),
    Option("dtype", _parse_dtype, None, "Convert floating-point tensors in a save, read or convert."),
    Option("keep_dtype", _parse_globs, (), "Globs of the keys that the option dtype does not convert."),
    Option("library_layout", parse_flag, True, "Convert Hugging Face folders as the model's library does."),
    Option("save_id", parse_text, None, "Names one attempt of a save with collective=False."),
    Option("spool_dir", _parse_path, None, "Where objects are built before an upload, when they must be."),
    Option(
        "spool", parse_flag, False, "Build every object in spool_dir first, for remotes that cannot stream."
    ),
    Option("storage_options", _parse_mapping, None, "Passed to the store's fsspec file system."),
    Option(
        "executor",
        _one_of("thread", "process"),
        "thread",
        'What writes a background save: "thread" or "process".',
    ),
    Option(
        "staging",
        _one_of("blocking", "overlapped"),
        "blocking",
        'When a snapshot is copied: "blocking" or "overlapped".',
    ),
    Option(
        "max_in_flight", parse_count, None, "Snapshots not yet saved. By default 1, or 2 with a durable tier."
    ),
    Option("start_timeout", parse_seconds, 600.0, "Seconds for the background processes to start."),
)


def suggest(name: object, known: Iterable[str]) -> str:
    """Return text for an error about an unknown name: the closest known name, then all known names."""
    known = sorted(set(known))
    return f"{nearest(name, known)}Known: {', '.join(known)}."


def resolve_options(given: Mapping[str, Any], declared: Iterable[Option]) -> dict[str, Any]:
    """Parse `given`, and return a value for every declared option.

    An absent or None value gets the default.
    """
    known = {option.name: option for option in (*declared, *CORE_OPTIONS)}
    values = {name: option.default for name, option in known.items()}
    for name, value in given.items():
        if name not in known:
            raise CheckpointError(f"Unknown option {name!r}. {suggest(name, known)}")
        if value is not None:
            try:
                values[name] = known[name].parse(value)
            except ValueError as expected:
                # The value is left out: it may hold a secret.
                raise CheckpointError(f"Option {name!r} must be {expected}.") from None
    return values
