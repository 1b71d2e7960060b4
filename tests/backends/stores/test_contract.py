"""The one store contract, on every store."""

import uuid

import pytest

from shardkeep.testing import StoreContract


class TestFile(StoreContract):
    many = 20  # It has no pages, and each put is synced to the disk.

    @pytest.fixture
    def store_uri(self, tmp_path):
        return f"file://{tmp_path}/run"


class TestMemory(StoreContract):
    @pytest.fixture
    def store_uri(self):
        return f"memory://{uuid.uuid4().hex}"


class TestBuckets(StoreContract):
    @pytest.fixture
    def store_uri(self, remote):
        return remote.uri()

    @pytest.fixture
    def store_options(self, remote):
        return remote.options


class TestAzure(StoreContract):
    many = 20  # A page holds 5,000 blobs, so test_azure.py tests pages with a smaller limit.

    @pytest.fixture
    def store_uri(self, azure):
        return azure.uri()

    @pytest.fixture
    def store_options(self, azure):
        return azure.options


class TestFsspecWithoutRename(StoreContract):
    @pytest.fixture
    def store_uri(self, dict_uri):
        return dict_uri


class TestFsspecLocal(StoreContract):
    atomic_create = False
    many = 20

    @pytest.fixture
    def store_uri(self, tmp_path):
        return f"local://{tmp_path}/run"


class TestFsspecFtp(StoreContract):
    atomic_create = False
    many = 20

    @pytest.fixture
    def store_uri(self, ftp):
        return f"{ftp}/{uuid.uuid4().hex}"

    @pytest.fixture
    def store_options(self):
        return {"storage_options": {"password": "ftp-password"}}
