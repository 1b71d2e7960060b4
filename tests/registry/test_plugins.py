"""Finding plugins, and what a faulty one costs."""

import subprocess
import sys
import uuid

import pytest
import torch

import shardkeep as sk
from shardkeep.backend import FormatBackend, StoreBackend, register_plugin
from shardkeep.cli import main
from shardkeep.registry import plugins
from shardkeep.registry.target import resolve
from shardkeep_backends.stores.memory import MemoryStore


def declaring(backends):
    return f"@hookimpl\ndef shardkeep_backends():\n    return {backends}\n"


ACME = declaring("[StoreBackend(['acme'], MemoryStore)]")


def works(scheme):
    uri = f"{scheme}://{uuid.uuid4().hex}"
    sk.save(uri, {"step": 1})
    return sk.read(uri) == {"step": 1}


def test_installing_is_all_that_a_scheme_needs(install):
    with pytest.raises(sk.BackendError, match="No plugin provides the store 'acme'"):
        works("acme")
    install("acme-store", "SHARDKEEP_API_VERSION = 1\n" + ACME, ["acme", "acme2"])
    assert works("acme") and works("torch+acme")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import acme_sdk", "ModuleNotFoundError: No module named 'acme_sdk'"),
        ("def (", "SyntaxError"),
        ("raise SystemExit('no licence')", "SystemExit: no licence"),
        (
            ACME.replace("backends", "backend"),
            "unknown hook 'shardkeep_backend'. Did you mean 'shardkeep_backends'",
        ),
        (ACME.replace("@hookimpl\n", ""), "without the decorator"),
        (ACME.replace("@hookimpl\n", "").replace("shardkeep_", "sk_"), "has no hook"),
        (ACME.replace("backends()", "backends(registry)"), "registry"),
        (ACME.replace("@hookimpl", "@hookimpl(wrapper=True)"), "wrapper"),
        ("SHARDKEEP_API_VERSION = 2\n" + ACME, "version 2 of shardkeep.backend, and this is version 1"),
        (declaring("1 / 0"), "ZeroDivisionError"),
        (declaring("StoreBackend(['acme'], MemoryStore)"), "not a list"),
        (declaring("[MemoryStore]"), "the class MemoryStore"),
        (declaring("[StoreBackend('acme', MemoryStore)]"), "where a list is expected"),
        (declaring("[StoreBackend(['Acme'], MemoryStore)]"), "which no URI can have"),
        (
            declaring("[StoreBackend(['acme'], MemoryStore, [Option('threads', int, 1, '')])]"),
            "which core has",
        ),
        (declaring("[Alias('acme', 'runs')]"), "relative path"),
        (declaring("[Defaults('hf+s3://bucket', {})]"), "unusable Defaults"),
        (declaring("[StoreBackend(['acme'], lambda context: __import__('acme_sdk'))]"), "'acme_sdk'"),
    ],
)
def test_a_faulty_plugin_breaks_only_its_own_scheme(install, source, cause):
    install("acme-store", source, ["acme"])
    install("other-store", ACME.replace("acme", "other"))
    with pytest.raises(sk.BackendError) as raised:
        works("acme")
    assert "acme-store:acme (version 1.2) failed to load" in str(raised.value) and cause in str(raised.value)
    assert works("other") and works("memory")


def test_a_failure_is_named_whatever_the_entry_point_is_called(install, caplog, capsys):
    install("acme-store", "import acme_sdk")
    with pytest.raises(sk.BackendError, match=r"acme-store:main .* 'acme_sdk'"):
        works("acme")
    assert "acme-store:main" in caplog.text
    assert main(["backends"]) == 0
    assert "acme-store:main (version 1.2) failed to load. ModuleNotFoundError" in capsys.readouterr().out


@pytest.mark.parametrize(
    "source", ["import acme_sdk", declaring("[DequantizerBackend('acme', lambda _: __import__('acme_sdk'))]")]
)
def test_a_dequantizer_that_fails_to_import_is_named(install, tmp_path, source):
    sk.save(f"hf+file://{tmp_path}/model", {"weight": torch.ones(2)})
    (tmp_path / "model/config.json").write_text('{"quantization_config": {"quant_method": "acme"}}')
    install("acme-quant", source)
    with pytest.raises(sk.BackendError, match=r"acme-quant:main .* 'acme_sdk'"):
        sk.read(tmp_path / "model")


def test_a_broken_plugins_scheme_does_not_pass_to_fsspec(install, tmp_path):
    install("acme-local", "import acme_sdk", ["local"])
    with pytest.raises(sk.BackendError, match="acme-local:local"):
        resolve(f"local://{tmp_path}", None)


def test_a_detector_that_cannot_import_leaves_the_others_to_detect():
    greedy = FormatBackend("greedy", None, lambda *_: __import__("acme_sdk"), priority=1000)
    with register_plugin(greedy):
        assert works("memory")


@pytest.mark.parametrize("disabled", ["acme-two", "Acme_Two", "x, acme-two:main", "acme-two:acme"])
def test_two_claims_are_an_error_until_one_is_disabled(install, monkeypatch, disabled):
    install("acme-one", ACME)
    install("acme-two", declaring("[Alias('acme', 'nowhere://x')]"))
    with pytest.raises(sk.BackendError, match=r"acme-one:main and acme-two:main .*_PLUGINS=acme-two:acme"):
        works("acme")
    assert works("memory")
    monkeypatch.setenv("SHARDKEEP_DISABLE_PLUGINS", disabled)
    plugins._registry = None
    assert works("acme")


def test_one_built_in_scheme_can_give_way(install, monkeypatch):
    monkeypatch.setenv("SHARDKEEP_DISABLE_PLUGINS", "shardkeep:s3")
    install("fast-s3", ACME.replace("acme", "s3"))
    assert plugins.registry().store("s3").schemes == ["s3"]
    assert "gs" in plugins.registry().store("gs").schemes


def test_a_disabled_plugin_is_not_imported(install, monkeypatch):
    monkeypatch.setenv("SHARDKEEP_DISABLE_PLUGINS", "acme-store")
    install("acme-store", ACME, ["acme"])
    with pytest.raises(sk.BackendError, match="acme-store:acme is disabled by SHARDKEEP_DISABLE_PLUGINS"):
        works("acme")
    assert "acme_store" not in sys.modules


def test_a_contested_format_is_an_error_when_it_is_detected_too(tmp_path):
    sk.save(tmp_path, {"step": 1})
    rival = register_plugin(FormatBackend("native", None, lambda *_: False), "rival")
    with rival, pytest.raises(sk.BackendError, match="shardkeep:native and rival"):
        sk.read(tmp_path)


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("memroy://x", "Did you mean 'memory'. Known: .*file, .*s3"),
        ("troch+file://x", "'torch'. Known: .*peer"),
    ],
)
def test_an_unknown_scheme_lists_the_known_and_the_nearest(uri, message):
    with pytest.raises(sk.BackendError, match=message):
        sk.inspect(uri)


def test_a_plugin_can_be_registered_in_process_for_a_while():
    with (
        register_plugin([StoreBackend(["one"], MemoryStore)]),
        register_plugin(StoreBackend(["two"], MemoryStore)),
    ):
        assert works("one") and works("two")
    with pytest.raises(sk.BackendError, match="No plugin provides"):
        works("one")
    with pytest.raises(sk.BackendError, match=r"The plugin mine failed to load. It has no hook"):
        register_plugin(object(), "mine")


def test_importing_and_finding_plugins_imports_nothing_heavy():
    code = (
        "import sys, shardkeep, shardkeep.backend; from shardkeep.registry.plugins import registry\n"
        "assert registry().plugins and not registry().absences()\n"
        "heavy = {'torch', 'numpy', 'botocore', 's3fs', 'gcsfs', 'aiohttp', 'fsspec', 'huggingface_hub'}\n"
        "assert not heavy & set(sys.modules), heavy & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
