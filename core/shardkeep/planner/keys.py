"""Paths (tuples of dict keys and list indexes), their dotted string keys, and glob matching on those keys."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from fnmatch import translate

from msgspec import Struct


class OddKey(Struct, frozen=True, gc=False):
    """A dict key that is neither a string nor an integer."""

    value: str
    """The key, encoded by `state.values`."""
    text: str
    """The key as it appears in a dotted key."""

    def __str__(self) -> str:
        return self.text


Part = str | int | OddKey
Path = tuple[Part, ...]

SUBCLASS = "__subclass__"
"""The key, below that of a tensor subclass that is saved in parts, of the value that describes it."""
INNER = "__inner__"
"""The key, below that of such a subclass, above its inner tensors."""

_WILDCARD = re.compile(r"[*?\[]")


def dotted(path: Path) -> str:
    """The plain dotted form of a path. Two paths can share it; `unique_keys` tells them apart."""
    return ".".join(map(str, path))


def unique_keys(paths: Sequence[Path]) -> list[str]:
    r"""A distinct key for each path: the dotted form, escaped only where two would print alike.

    A literal dot becomes `\.`. Where that is not enough (`1` beside `"1"`), parts that are not
    strings are put in angle brackets.
    """
    keys = [dotted(path) for path in paths]
    for show in (_escaped, _typed):
        if len(set(keys)) == len(keys):
            break
        counts = Counter(keys)
        keys = [
            ".".join(map(show, path)) if counts[key] > 1 else key
            for path, key in zip(paths, keys, strict=True)
        ]
    if len(set(keys)) < len(keys):
        # An escaped key can equal another path's plain key. Escaping everything always separates them.
        keys = [".".join(map(_typed, path)) for path in paths]
    return keys


def _escaped(part: Part) -> str:
    return str(part).replace(".", "\\.")


def _typed(part: Part) -> str:
    text = re.sub(r"[\\.<]", r"\\\g<0>", str(part))
    return text if isinstance(part, str) else f"<{text}>"


def matcher(patterns: str | Iterable[str]) -> Callable[[str], bool]:
    """Return a predicate that tests a dotted key against `patterns`.

    A pattern is a key or a glob, and also matches every key below one that it matches.
    """
    names = {patterns} if isinstance(patterns, str) else set(patterns)
    if not names:
        return lambda key: False
    # Index the globs by their literal prefix, so that a key is tested only against those that can match. A
    # mixture-of-experts model may have a pattern for each expert.
    globs: dict[str, list[str]] = {}
    for name in names:
        if (head := literal_head(name)) != name:
            globs.setdefault(head[: head.rfind(".") + 1], []).extend((name, f"{name}.*"))
    tests = {head: re.compile("|".join(map(translate, its))).match for head, its in globs.items()}

    def matches(key: str) -> bool:
        start = 0
        while True:
            if (test := tests.get(key[:start])) and test(key):
                return True
            start = key.find(".", start) + 1
            if not start or key[: start - 1] in names:
                return bool(start) or key in names

    return matches


def literal_head(pattern: str) -> str:
    """Return the part of a glob before its first wildcard."""
    return _WILDCARD.split(pattern, 1)[0]


def respell(path: Path, key: str) -> Path:
    """Split the dotted `key` into a path, reusing the leading and trailing parts of `path` that match it.

    Reused parts keep their type and their inner dots, so that a renamed path keeps its structure.
    """
    words = key.split(".")
    head: list[Part] = []
    tail: list[Part] = []
    parts = list(path)
    while parts and words[: len(spelt := str(parts[0]).split("."))] == spelt:
        head.append(parts.pop(0))
        del words[: len(spelt)]
    while parts and words[-len(spelt := str(parts[-1]).split(".")) :] == spelt:
        tail.insert(0, parts.pop())
        del words[-len(spelt) :]
    return (*head, *words, *tail)


def beside(path: Path, key: str) -> Path:
    """Return a path for the dotted `key` that stays within as many of the containers of `path` as it can."""
    for length in range(len(path) - 1, 0, -1):
        if key.startswith(head := f"{dotted(path[:length])}."):
            return (*path[:length], key.removeprefix(head))
    return (key,)
