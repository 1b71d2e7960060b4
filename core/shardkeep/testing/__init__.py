"""Conformance suites for plugins, to be subclassed in a pytest module. Needs pytest."""

import pytest

pytest.register_assert_rewrite("shardkeep.testing.store_contract")

from shardkeep.testing.store_contract import StoreContract  # noqa: E402

__all__ = ["StoreContract"]
