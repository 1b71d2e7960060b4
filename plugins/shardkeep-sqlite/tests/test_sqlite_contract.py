import pytest

from shardkeep.testing import StoreContract


class TestSqlite(StoreContract):
    many = 20  # A listing has no pages here.

    @pytest.fixture
    def store_uri(self, tmp_path):
        return f"sqlite://{tmp_path}/run.db"
