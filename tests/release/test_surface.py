"""A program written against a release keeps working: nothing public goes, or changes unnoticed."""

from release import surface


def test_the_public_surface_is_the_recorded_one():
    recorded, present = set(surface.SNAPSHOT.read_text().splitlines()), set(surface.describe())
    assert sorted(recorded - present) == [], "These are gone or have changed. Programs may rely on them."
    assert sorted(present - recorded) == [], "To make these public for good, run tests/release/surface.py."
