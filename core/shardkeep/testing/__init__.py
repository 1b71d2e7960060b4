"""Conformance suites for store, format and layer plugins, to subclass in a pytest module. Needs pytest."""

import pytest

pytest.register_assert_rewrite(
    *(
        f"shardkeep.testing.{name}"
        for name in ("store_contract", "format_contract", "layer_contract", "samples")
    )
)

from shardkeep.testing.format_contract import FormatContract  # noqa: E402
from shardkeep.testing.layer_contract import LayerContract  # noqa: E402
from shardkeep.testing.store_contract import StoreContract  # noqa: E402

__all__ = ["FormatContract", "LayerContract", "StoreContract"]
