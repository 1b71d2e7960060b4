from functools import partial

import pytest

from soak.jobs import Launcher
from soak.places import Place
from soak.scenarios import SCENARIOS, rehearse


@pytest.fixture(scope="session")
def launcher():
    launcher = Launcher()
    launcher.warm(rehearse)
    yield launcher
    launcher.close()


@pytest.fixture(scope="session")
def bucket(s3, launcher):
    place = Place(s3.uri(), s3)
    launcher.warm(partial(SCENARIOS["save"].act, place.fresh()))
    return place


@pytest.fixture
def place(request, tmp_path):
    """A folder, or with the indirect parameter "s3" a prefix of a bucket."""
    if getattr(request, "param", "disk") == "s3":
        return request.getfixturevalue("bucket").fresh()
    return Place.at(tmp_path)
