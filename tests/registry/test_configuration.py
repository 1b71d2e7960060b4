"""Aliases, defaults and the environment."""

import re
from fractions import Fraction
from pathlib import Path

import pytest
import torch

import shardkeep as sk
from shardkeep.backend import Alias, Defaults, Option, StoreBackend, register_plugin
from shardkeep.registry.target import resolve
from shardkeep_backends.stores.filesystem import FileStore
from support.steps import folders


def option(uri, name="threads", given=None):
    return resolve(uri, given).options[name]


def test_the_call_beats_the_environment_which_beats_a_plugin(install, monkeypatch):
    assert option("memory://a") is None
    install(
        "acme-site", "@hookimpl\ndef shardkeep_backends():\n    return [Defaults('memory', {'threads': 1})]"
    )
    assert option("memory://a") == 1
    monkeypatch.setenv("SHARDKEEP_THREADS", "2")
    assert option("memory://a") == option("memory://a", given={"threads": None}) == 2
    assert option("memory://a", given={"threads": 3}) == 3


def test_the_manuals_site_package_works(install):
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    install("acme-site", re.search(r"# acme_site\.py\n(.*?)```", page, re.DOTALL)[1])
    target = resolve("hf+team://run-7", None)
    assert (target.scheme, target.location) == ("s3", "checkpoints/team/run-7")
    assert target.options["storage_options"] == {"endpoint_url": "https://objects.acme.example"}
    assert (target.options["threads"], target.options["max_shard_size"]) == (32, 2 * 10**9)


def test_the_most_specific_default_wins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matches = ["*", "hf+", "gs", "gs://bucket", "gs://bucket/run-1/", f"{tmp_path}/fast", "team://big"]
    defaults = [Defaults(match, {"threads": n}) for n, match in enumerate(matches, 1)]
    expected = {
        "memory://a": 1,
        "hf://org/model": 1,
        "hf+memory://a": 2,
        "hf+gs://other": 3,
        "gcs://bucket-2": 3,
        "gs://bucket/run-10": 4,
        "gs://bucket/run-1": 5,
        "gs://bucket/run-1/step-1": 5,
        "fast/run": 6,
        "faster": 1,
        "team://big/step-1": 7,
        "team://small": 8,
    }
    with register_plugin([*defaults, Alias("team", "gs://bucket/run-1", {"threads": 8})]):
        assert {uri: option(uri) for uri in expected} == expected


def test_storage_options_are_merged_key_by_key(monkeypatch):
    site = {"endpoint_url": "site", "key": "site", "client_kwargs": {"region_name": "site"}}
    monkeypatch.setenv("SHARDKEEP_STORAGE_OPTIONS", '{"key": "environment", "secret": "environment"}')
    with register_plugin(Alias("team", "s3://bucket", {"storage_options": site})):
        given = {"storage_options": {"secret": "call", "client_kwargs": {"verify": False}}}
        assert option("team://run", "storage_options", given) == {
            "endpoint_url": "site",
            "key": "environment",
            "secret": "call",
            "client_kwargs": {"region_name": "site", "verify": False},
        }
        assert "endpoint_url" not in option("s3://bucket/run", "storage_options")
    assert site["client_kwargs"] == {"region_name": "site"}


def test_an_alias_takes_formats_and_other_aliases(tmp_path):
    with register_plugin([Alias("team", str(tmp_path)), Alias("exports", "hf+team://exports")]):
        for uri in ("team://run-7", "exports://a", "torch+exports://b"):
            sk.save(uri, {"weight": torch.ones(2)})
    formats = [sk.inspect(tmp_path / name).format for name in ("run-7", "exports/a", "exports/b")]
    assert formats == ["native", "hf", "torch"]


def test_an_alias_reaches_its_bucket_at_its_endpoint(remote):
    root = remote.uri()
    with register_plugin(Alias("team", root, remote.options)):
        sk.save("team://run-7", {"step": 7})
    assert sk.read(f"{root}/run-7", options=remote.options) == {"step": 7}


@pytest.mark.parametrize("root", ["team://run", "team://"])
def test_a_checkpointer_keeps_an_aliass_options(tmp_path, root):
    keys = set()

    def open_store(context):
        keys.add(context.options["vault_key"])
        return FileStore(context)

    vault = StoreBackend(["vault"], open_store, [Option("vault_key", str, None, "")])
    with register_plugin([vault, Alias("team", f"vault://{tmp_path}", {"vault_key": "ours"})]):
        with sk.Checkpointer(root, keep_last=1) as checkpointer:
            for step in (1, 2):
                checkpointer.save(step, {"step": step})
        assert sk.Checkpointer(root).restore({"step": 0}) == 2
    assert keys == {"ours"} and folders(tmp_path / root.removeprefix("team://")) == [2]


def test_a_second_uri_of_a_call_gets_its_own_endpoint():
    aliases = [Alias(name, "s3://bucket", {"storage_options": {"endpoint_url": name}}) for name in "ab"]
    with register_plugin(aliases):
        target = resolve("a://run", {"storage_options": {"key": "for a"}})
        assert target.beside("a://base").options["storage_options"] == {"endpoint_url": "a", "key": "for a"}
        assert target.beside("b://base").options["storage_options"] == {"endpoint_url": "b"}


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("verify", "0", False),
        ("verify", "Off", False),
        ("verify", "", True),
        ("spool", "1", True),
        ("threads", "1", 1),
        ("memory_budget", "1GiB", 1 << 30),
        ("stale_after", "1.5", 1.5),
        ("node", "007", "007"),
        ("node", "true", "true"),
        ("replicas", "0", 0),
        ("quantize", "*.mlp.*", ("*.mlp.*",)),
        ("quantize", '["a", "b"]', ("a", "b")),
        ("block_size", "[64, 32]", (64, 32)),
    ],
)
def test_a_variable_takes_its_options_type(monkeypatch, name, text, value):
    monkeypatch.setenv(f"SHARDKEEP_{name.upper()}", text)
    assert repr(option("peer+memory://a", name)) == repr(value)


def test_a_variable_of_an_unused_backend_is_ignored_and_a_misspelt_one_is_noted(monkeypatch, caplog):
    for name in ("MAX_SHARD_SIZE", "MEMORY_BUGDET", "RUN_NAME"):
        monkeypatch.setenv(f"SHARDKEEP_{name}", "nonsense")
    for _ in range(2):
        resolve("memory://a", None, writing=True)
    assert caplog.messages == [
        "SHARDKEEP_MEMORY_BUGDET names no option, and is ignored. Did you mean SHARDKEEP_MEMORY_BUDGET?"
    ]


def test_a_bad_variable_is_named_and_not_shown(monkeypatch):
    monkeypatch.setenv("SHARDKEEP_STORAGE_OPTIONS", "{secret: hunter2}")
    with pytest.raises(
        sk.CheckpointError, match="comes from SHARDKEEP_STORAGE_OPTIONS, must be a map"
    ) as raised:
        sk.inspect("memory://a")
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("declarations", "message"),
    [
        ([Defaults("a", {"thread": 1})], "'thread' in the defaults of site for a. Did you mean 'threads'"),
        ([Defaults("a", {"threads": 0})], "comes from the defaults of site for a, must be a whole number"),
        ([Defaults("a", {"threads": 1}), Defaults("a://", {"threads": 2})], "one value in .* and another in"),
        ([Alias("b", "a://y")], "a -> b -> a"),
    ],
)
def test_bad_configuration_is_explained_and_stays_local(declarations, message):
    target = "b://x" if isinstance(declarations[0], Alias) else "memory://x"
    with register_plugin([Alias("a", target), *declarations], "site"):
        with pytest.raises(sk.CheckpointError, match=message):
            resolve("a://run", None)
        assert option("memory://x/run") is None


def test_the_environment_reaches_ranks_that_read_through_another(ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDKEEP_ALLOW_PICKLE", "true")
    sk.save(tmp_path, {"ratio": Fraction(1, 3)})

    def body(rank):
        sk.load(tmp_path, state := {"ratio": None}, reader=0)
        return state["ratio"]

    assert ranks.run(2, body) == [Fraction(1, 3)] * 2
