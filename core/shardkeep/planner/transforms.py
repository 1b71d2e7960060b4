"""The transforms that users describe, and what each does to a set of named views."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from shardkeep.errors import CheckpointError, StateMismatchError, bullets, nearest
from shardkeep.planner.views import View, concatenate, stack

Views = dict[str, View]
_Size = Annotated[int, Meta(ge=1)]
_Patterns = Annotated[Sequence[str], Meta(min_length=1)]
_NUMBER = "#"


class _Transform(Struct, frozen=True, tag_field="op", tag=str.lower, forbid_unknown_fields=True):
    def _results(self, tensors: "_Tensors") -> Iterator[tuple[Sequence[str], Views]]:
        """Yield each group of keys that the transform replaces, with the views that replace it."""
        raise NotImplementedError


class Rename(_Transform, frozen=True):
    """Give the tensors that match `source` the key `target`."""

    source: str
    target: str

    def _inverse(self) -> "Rename":
        return Rename(self.target, self.source)

    def _results(self, tensors: "_Tensors") -> Iterator[tuple[Sequence[str], Views]]:
        for key, stars in tensors.matching(self.source):
            yield [key], {_filled(self.target, stars): tensors.views[key]}


class Concat(_Transform, frozen=True):
    """Join `sources` along `dim` into `target`. `sizes` are their proportions, which the inverse needs."""

    sources: _Patterns
    target: str
    sizes: Sequence[_Size] | None = None
    dim: int = 0

    def _inverse(self) -> "Split":
        if self.sizes is None:
            raise CheckpointError(
                f"To split {self.target} again, its Concat needs sizes: the proportions of the parts, "
                "such as [1, 1] for halves."
            )
        return Split(self.target, self.sources, self.sizes, self.dim)

    def _results(self, tensors: "_Tensors") -> Iterator[tuple[Sequence[str], Views]]:
        for stars in dict.fromkeys(stars for _, stars in tensors.matching(*self.sources)):
            keys = [_filled(source, stars) for source in self.sources]
            views = tensors.take(keys)
            joined = concatenate(views, dim := _dim(self.dim, len(views[0].shape)))
            found = [view.shape[dim] for view in views]
            if self.sizes is not None and found != _scaled(self.sizes, sum(found), len(keys)):
                raise ValueError(f"the parts have the sizes {found}, in other proportions than sizes")
            yield keys, {_filled(self.target, stars): joined}


class Split(_Transform, frozen=True):
    """Cut `source` along `dim` into `targets`, in the proportions `sizes`."""

    source: str
    targets: _Patterns
    sizes: Sequence[_Size]
    dim: int = 0

    def _inverse(self) -> Concat:
        return Concat(self.targets, self.source, self.sizes, self.dim)

    def _results(self, tensors: "_Tensors") -> Iterator[tuple[Sequence[str], Views]]:
        for key, stars in tensors.matching(self.source):
            [view] = tensors.take([key])
            dim = _dim(self.dim, len(view.shape))
            edges = pairwise(accumulate(_scaled(self.sizes, view.shape[dim], len(self.targets)), initial=0))
            for target, (start, stop) in zip(self.targets, edges, strict=True):
                yield [key], {_filled(target, stars): view.narrow(dim, start, stop)}


class Stack(_Transform, frozen=True):
    """Stack numbered tensors along a new dimension `dim`. In `source`, `#` stands for the number."""

    source: str
    target: str
    dim: int = 0

    def _inverse(self) -> "Unstack":
        return Unstack(self.target, self.source, self.dim)

    def _results(self, tensors: "_Tensors") -> Iterator[tuple[Sequence[str], Views]]:
        counts: dict[tuple[str, ...], int] = {}
        for _, stars in tensors.matching(self.source, numbered=True):
            counts[stars] = counts.get(stars, 0) + 1
        for stars, count in counts.items():
            keys = [_filled(self.source.replace(_NUMBER, str(number)), stars) for number in range(count)]
            views = tensors.take(keys)
            if len(shapes := {view.shape for view in views}) > 1:
                raise ValueError(f"the shapes differ: {', '.join(map(str, sorted(shapes)))}")
            yield keys, {_filled(self.target, stars): stack(views, _dim(self.dim, len(views[0].shape) + 1))}


class Unstack(_Transform, frozen=True):
    """Make a tensor of each index along `dim`. In `target`, `#` stands for the index."""

    source: str
    target: str
    dim: int = 0

    def _inverse(self) -> Stack:
        return Stack(self.target, self.source, self.dim)

    def _results(self, tensors: "_Tensors") -> Iterator[tuple[Sequence[str], Views]]:
        for key, stars in tensors.matching(self.source):
            [view] = tensors.take([key])
            dim = _dim(self.dim, len(view.shape))
            names = (self.target.replace(_NUMBER, str(index)) for index in range(view.shape[dim]))
            yield [key], {_filled(name, stars): view.select(dim, i) for i, name in enumerate(names)}


class Transpose(_Transform, frozen=True):
    """Swap two dimensions of the tensors that match `keys`."""

    keys: str | _Patterns
    dim0: int = -2
    dim1: int = -1

    def _inverse(self) -> Self:
        return self

    def _results(self, tensors: "_Tensors") -> Iterator[tuple[Sequence[str], Views]]:
        def transposed(view: View) -> View:
            order = list(range(len(view.shape)))
            one, other = _dim(self.dim0, len(order)), _dim(self.dim1, len(order))
            order[one], order[other] = other, one
            return view.permute(order)

        return tensors.changed(self.keys, transposed)


class Permute(_Transform, frozen=True):
    """Reorder the indexes along `dim`: unflatten it to `sizes`, put those in `order`, and flatten them.

    One of `sizes` may be -1, as in `torch.unflatten`.
    """

    keys: str | _Patterns
    sizes: Sequence[int]
    order: Sequence[int]
    dim: int = 0

    def _inverse(self) -> Self:
        order = [self.order.index(position) for position in range(len(self.order))]
        return replace(self, sizes=[self.sizes[position] for position in self.order], order=order)

    def _results(self, tensors: "_Tensors") -> Iterator[tuple[Sequence[str], Views]]:
        def permuted(view: View) -> View:
            shape, dim = view.shape, _dim(self.dim, len(view.shape))
            sizes = [shape[dim] // -prod(self.sizes) if size == -1 else size for size in self.sizes]
            if prod(sizes) != shape[dim]:
                raise ValueError(f"a dimension of size {shape[dim]} cannot be unflattened to {self.sizes}")
            split = view.reshape((*shape[:dim], *sizes, *shape[dim + 1 :]))
            order = list(range(len(split.shape)))
            order[dim : dim + len(sizes)] = [dim + position for position in self.order]
            return split.permute(order).reshape(shape)

        return tensors.changed(self.keys, permuted)


class Resize(_Transform, frozen=True):
    """Pad or crop the end of `dim`, from the size `old` to `new`. Tensors tied to `keys` are resized too.

    A load leaves the added elements as they are. An export or a conversion writes zeros.
    """

    keys: str | _Patterns
    old: _Size
    new: _Size
    dim: int = 0

    def _inverse(self) -> Self:
        return replace(self, old=self.new, new=self.old)

    def _results(self, tensors: "_Tensors") -> Iterator[tuple[Sequence[str], Views]]:
        def resized(view: View) -> View:
            if view.shape[dim := _dim(self.dim, len(view.shape))] != self.old:
                raise ValueError(f"the shape is {view.shape}, where dimension {dim} should be {self.old}")
            return view.narrow(dim, 0, self.new)

        return tensors.changed(self.keys, resized, with_tied=True)


Transform = Rename | Concat | Split | Stack | Unstack | Transpose | Permute | Resize
Transforms = Iterable[Transform | Mapping[str, Any]]


def invert(transforms: Transforms) -> list[Transform]:
    """Return the transforms that undo `transforms`."""
    return [transform._inverse() for transform in reversed(parse_transforms(transforms))]


def parse_transforms(given: object) -> list[Transform]:
    """Check a list of transforms, each an object or its JSON form, and return them as objects."""
    if not isinstance(given, Iterable) or isinstance(given, str | Mapping):
        raise CheckpointError(f"transforms must be a list of transforms, not a {type(given).__name__}.")
    try:
        transforms = msgspec.convert(msgspec.to_builtins(list(given)), list[Transform])
    except (msgspec.ValidationError, TypeError) as error:
        raise CheckpointError(f"transforms is not valid: {error}.") from None
    for transform in transforms:
        if problem := _problem(transform):
            raise CheckpointError(f"{transform} is not valid: {problem}.")
    return transforms


def apply_transforms(transforms: Sequence[Transform], views: Views, ties: Mapping[str, str]) -> Views:
    """Return `views` after each transform in turn. `ties` gives the source that a tied source repeats.

    Raises `StateMismatchError` if a pattern matches nothing, or a transform does not fit what it matches.
    """
    for transform in transforms:
        tensors = _Tensors(views, ties)
        try:
            views = tensors.replaced(transform._results(tensors))
        except ValueError as error:
            place = f" to {', '.join(tensors.taken[:3])}" if tensors.taken else ""
            raise StateMismatchError(f"Cannot apply {transform}{place}: {str(error).strip()}") from None
    return views


def require_optimizer_state_alike(before: Views, after: Views) -> None:
    """Raise if a parameter was rearranged and its optimizer state was not, so that they no longer match."""
    untouched = set(before.values())
    changed = {key for view in after.values() if view not in untouched for key in view.sources}
    # An optimizer names a parameter by the end of its key, as in "optimizer.state.<name>.exp_avg".
    names = {key.split(".", skipped)[-1] for key in changed for skipped in range(key.count(".") + 1)}
    stale = [
        key
        for key, view in after.items()
        if view.shape and view in untouched and key.partition(".state.")[2].rpartition(".")[0] in names
    ]
    if stale:
        raise StateMismatchError(
            "The transforms rearrange parameters, but not their optimizer state. Leave the optimizer out, "
            f"or transform these too:{bullets(stale[:20])}"
        )


class _Tensors:
    """The views that one transform is applied to."""

    def __init__(self, views: Views, ties: Mapping[str, str]) -> None:
        self.views = views
        self.taken: Sequence[str] = ()
        """The keys that the transform is working on, for error messages."""
        self._ties = ties

    def matching(self, *patterns: str, numbered: bool = False) -> Iterator[tuple[str, tuple[str, ...]]]:
        """Yield each key that a pattern matches, with the text that each `*` stands for."""
        for pattern in patterns:
            expression = "(.*?)".join(map(re.escape, pattern.split("*")))
            match = re.compile(expression.replace(re.escape(_NUMBER), r"\d+") if numbered else expression)
            found = [(key, result.groups()) for key in self.views if (result := match.fullmatch(key))]
            if not found:
                self.taken = ()
                raise ValueError(f"no tensor matches {pattern!r}. {nearest(pattern, self.views)}")
            yield from found

    def take(self, keys: Sequence[str]) -> list[View]:
        self.taken = keys
        if absent := [key for key in keys if key not in self.views]:
            raise ValueError(f"there is no {absent[0]}")
        return [self.views[key] for key in keys]

    def changed(
        self, patterns: str | Sequence[str], change: Callable[[View], View], *, with_tied: bool = False
    ) -> Iterator[tuple[Sequence[str], Views]]:
        found = {key: self.views[key] for key, _ in self.matching(*_listed(patterns))}
        if with_tied and self._ties:
            tied = {view.with_sources(self._ties) for view in found.values()}
            found = {key: view for key, view in self.views.items() if view.with_sources(self._ties) in tied}
        for key in found:
            yield [key], {key: change(*self.take([key]))}

    def replaced(self, results: Iterable[tuple[Sequence[str], Views]]) -> Views:
        """Return the views with the results in the place of the first key that each replaces."""
        replacements: dict[str, list[tuple[str, View]]] = {}
        for keys, made in results:
            for key in keys:
                replacements.setdefault(key, [])
            replacements[keys[0]] += made.items()
        self.taken = ()
        views: Views = {}
        for old in self.views.items():
            for key, view in replacements.get(old[0], [old]):
                if key in views:
                    raise ValueError(f"two tensors would have the key {key}")
                views[key] = view
        return views


def _problem(transform: Transform) -> str | None:
    """Return what is wrong with a transform whatever it is applied to, or None."""
    if isinstance(transform, Permute):
        if sorted(transform.order) != list(range(len(transform.sizes))):
            return "order must list each position of sizes once, counting from 0"
        if [size for size in transform.sizes if size < 1] not in ([], [-1]):
            return "sizes must be positive, but for one that may be -1"
    if isinstance(transform, Transpose | Permute | Resize):
        return None
    sources = transform.sources if isinstance(transform, Concat) else [transform.source]
    targets = transform.targets if isinstance(transform, Split) else [transform.target]
    if len({pattern.count("*") for pattern in (*sources, *targets)}) > 1:
        return "all its patterns must have the same number of *"
    numbered = {Stack: sources, Unstack: targets}.get(type(transform))
    if numbered and numbered[0].count(_NUMBER) != 1:
        return f"{numbered[0]!r} must have one {_NUMBER}, in the place of the number"
    return None


def _listed(patterns: str | Sequence[str]) -> Sequence[str]:
    return [patterns] if isinstance(patterns, str) else patterns


def _filled(pattern: str, stars: Sequence[str]) -> str:
    return "".join(text + star for text, star in zip(pattern.split("*"), (*stars, ""), strict=True))


def _dim(dim: int, count: int) -> int:
    if not -count <= dim < count:
        raise ValueError(f"there is no dimension {dim}")
    return dim % count


def _scaled(proportions: Sequence[int], total: int, count: int) -> list[int]:
    """Divide `total` into `count` sizes in the given proportions."""
    if len(proportions) != count:
        raise ValueError(f"sizes has {len(proportions)} items for {count} parts")
    if any(total * part % sum(proportions) for part in proportions):
        raise ValueError(f"a dimension of size {total} cannot be cut in the proportions {proportions}")
    return [total * part // sum(proportions) for part in proportions]
