"""A plugin may override or call a method under either of its names, and its abilities are detected."""

import pytest

from shardkeep.backend import (
    Format,
    Holdings,
    LayerContext,
    RankGroup,
    StoredObjects,
    SupportsSavePart,
    SupportsStoredObjects,
    Team,
    Writer,
)


class PlainFormat(Format):
    open = writer = None


class PlainWriter(Writer):
    prepare = write = commit = None


METHODS = [
    (lambda cls: cls(None), PlainFormat, ("stored_objects", "holdings")),
    (lambda cls: cls(None), PlainFormat, ("save_part", "write_part")),
    (lambda cls: cls(), PlainWriter, ("remove_replaced", "tidy")),
]


def test_both_names_of_a_type_are_the_same():
    assert Holdings is StoredObjects and Team is RankGroup
    context = LayerContext(None, {}, None, team="ranks")
    assert context.group == context.team == "ranks"


@pytest.mark.parametrize(("make", "base", "names"), METHODS)
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("second", [0, 1])
@pytest.mark.parametrize("called", [0, 1])
def test_an_override_under_either_name_extends_its_parent(make, base, names, first, second, called):
    parent = type("Parent", (base,), {names[first]: lambda self: ["parent"]})

    def override(self):
        return [*getattr(super(child, self), names[called])(), "child"]

    child = type("Child", (parent,), {names[second]: override})
    assert [getattr(make(child), name)() for name in names] == [["parent", "child"]] * 2


@pytest.mark.parametrize("name", ["remove_replaced", "tidy"])
def test_a_writer_may_call_the_default_under_either_name(name):
    class Old(PlainWriter):
        def tidy(self):
            getattr(super(), name)()
            return "done"

    assert Old().remove_replaced() == "done"


@pytest.mark.parametrize(
    ("name", "protocol"),
    [
        ("stored_objects", SupportsStoredObjects),
        ("holdings", SupportsStoredObjects),
        ("save_part", SupportsSavePart),
        ("write_part", SupportsSavePart),
    ],
)
def test_an_ability_is_detected_only_where_it_is_implemented(name, protocol):
    direct = type("Direct", (PlainFormat,), {name: lambda self: None})
    mixed = type("Mixed", (type("Mixin", (), {name: lambda self: None}), PlainFormat), {})
    for cls in (direct, mixed, type("Inheriting", (direct,), {})):
        assert [p for p in (SupportsStoredObjects, SupportsSavePart) if isinstance(cls(None), p)] == [
            protocol
        ]
    assert not isinstance(PlainFormat(None), protocol)


def test_a_format_without_the_ability_still_raises():
    with pytest.raises(NotImplementedError):
        PlainFormat(None).holdings()
