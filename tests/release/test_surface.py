"""A program written against a release keeps working: nothing public goes, or changes unnoticed."""

import pytest

from release import surface


def test_the_public_surface_is_the_recorded_one():
    recorded, present = set(surface.SNAPSHOT.read_text().splitlines()), set(surface.describe())
    gone = [old for old in recorded - present if not any(surface.extends(new, old) for new in present)]
    assert sorted(gone) == [], "These are gone or have changed. Programs may rely on them."
    assert sorted(present - recorded) == [], "To make these public for good, run tests/release/surface.py."


@pytest.mark.parametrize(
    ("recorded", "line", "compatible"),
    [
        ("f(a)", "f(a, *, b=None)", True),
        ("f()", "f(*, b=None, c=())", True),
        ("f(a, *, b=1)", "f(a, *, b=1, c=2)", True),
        ("f(a, *, b=1)", "f(a, c=2, b=1)", True),
        ("f(a, b=1)", "f(a, c=2, b=1)", False),
        ("f(a)", "f(a, *, b)", False),
        ("f(a)", "f(a, *, b=1, c)", False),
        ("f(a, b=1)", "f(a, b=12, *, c=1)", False),
        ("f(a, b)", "f(a, *, b=1)", False),
        ("hook f(a)", "hook f(a, *, b=1)", False),
        ("shardkeep.backend.Store.put(a)", "shardkeep.backend.Store.put(a, b=1)", False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(recorded, line, compatible):
    assert surface.extends(line, recorded) is compatible
