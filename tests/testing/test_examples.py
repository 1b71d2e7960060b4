"""The manual's plugins are right, and the manual leaves nothing out."""

import re
from pathlib import Path

import pytest

import shardkeep.backend
from shardkeep.backend import register_plugin
from shardkeep.registry.options import CORE_OPTIONS
from shardkeep.testing import FormatContract, LayerContract

ROOT = Path(__file__).parents[2]


class TestFlat(FormatContract):
    checksums = True

    @pytest.fixture
    def format_name(self, flat):
        with register_plugin(flat):
            yield "flat"


class TestTwice(LayerContract):
    survives_a_lost_object = True

    @pytest.fixture
    def layer_name(self, twice):
        with register_plugin(twice):
            yield "twice"


class TestDeflate(LayerContract):
    @pytest.fixture
    def layer_name(self, deflate):
        with register_plugin(deflate):
            yield "deflate"


def test_the_tutorial_quotes_the_sqlite_package():
    page = (ROOT / "docs/plugins.md").read_text()
    tutorial = page.partition("## Tutorial")[2].partition("\n## ")[0]
    quotes = re.findall(r"```\w+\n# (\S+\.(?:py|toml))\n(.*?)```", tutorial, re.S)
    assert len(quotes) >= 3
    for name, text in quotes:
        source = (ROOT / "plugins/shardkeep-sqlite" / name).read_text()
        assert "".join(text.split()) in "".join(source.split()), name


def test_the_reference_has_every_name_and_every_core_option():
    page = (ROOT / "docs/backend-api.md").read_text()
    assert [name for name in shardkeep.backend.__all__ if not re.search(rf"`@?{name}\b", page)] == []
    page = (ROOT / "docs/configuration.md").read_text()
    assert [option.name for option in CORE_OPTIONS if f"| `{option.name}` |" not in page] == []
