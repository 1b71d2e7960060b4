"""The built-in formats and layer pass the suites that plugins get. tests/stores does so for the stores."""

import pytest

from shardkeep.testing import FormatContract, LayerContract


def named(name):
    return pytest.fixture(lambda self: name)


class TestNative(FormatContract):
    format_name = named("native")
    checksums = True


class TestHf(FormatContract):
    format_name = named("hf")
    atomic_overwrite = False


class TestHfq(FormatContract):
    format_name = named("hfq")
    atomic_overwrite = False


class TestTorch(FormatContract):
    format_name = named("torch")
    checksums = True


class TestDcp(FormatContract):
    format_name = named("dcp")


class TestPeer(LayerContract):
    layer_name = named("peer")
    survives_a_lost_object = True

    def layer_options(self, rank):
        return {"node": f"node-{rank}"}


class TestZstd(LayerContract):
    layer_name = named("zstd")
