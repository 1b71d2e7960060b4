import base64
import json
import os
import shutil

import pytest
import torch
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from shardkeep_encrypt.layer import EncryptLayer

import shardkeep as sk
from shardkeep.backend import Block, hookimpl, register_plugin
from shardkeep.registry.target import resolve
from shardkeep.testing import LayerContract

OLD, NEW = bytes(range(32)), bytes(range(100, 132))
SECRET = b"a secret that must not be stored"


def keys(*given):
    return {"encrypt_keys": list(given)}


def state(step=0):
    secret = torch.frombuffer(bytearray(SECRET * 100_000), dtype=torch.uint8)
    return {"confidential_name": secret, "note": SECRET.decode(), "step": step}


def assert_reads(uri, step=0, options=None):
    found = sk.read(uri, options=options)
    assert found["step"] == step and torch.equal(found["confidential_name"], state()["confidential_name"])


def stored(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def train(root, steps, options, **keywords):
    events = []

    class Observer:
        @hookimpl
        def shardkeep_event(self, event):
            events.append(event)

    with register_plugin(Observer(), "observer"), sk.Checkpointer(root, options=options, **keywords) as ckpt:
        restored = ckpt.restore(state())
        for step in steps:
            ckpt.save(step, state(step))
    return restored, [event.reused > 1 << 20 for event in events if event.kind == "committed"]


class TestContract(LayerContract):
    @pytest.fixture
    def layer_name(self):
        return "encrypt"

    def layer_options(self, rank):
        return keys(OLD)


@pytest.mark.parametrize("prefix", ["encrypt", "encrypt+zstd", "torch+encrypt", "dcp+encrypt"])
def test_neither_state_nor_key_is_stored_or_logged(tmp_path, caplog, prefix):
    caplog.set_level("DEBUG")
    report = sk.save(uri := f"{prefix}+file://{tmp_path}/c", state(), options=keys(OLD))
    assert_reads(uri, options=keys(OLD))
    contents = [
        *stored(tmp_path).values(),
        caplog.text.encode(),
        repr((report, resolve(uri, keys(OLD)))).encode(),
    ]
    contents += [
        base64.b64decode(json.loads(path.read_bytes())["envelope"]) for path in tmp_path.rglob("*.json")
    ]
    for forbidden in (SECRET, b"confidential_name", OLD, OLD.hex().encode(), repr(OLD).encode()):
        assert not any(forbidden in content for content in contents)
    assert "zstd" not in prefix or report.bytes < 100_000


def test_a_block_is_what_the_readme_says_and_no_nonce_repeats():
    layer = EncryptLayer([OLD])
    parameters = layer.begin()
    key = HKDF(SHA256(), 32, parameters[8:], b"shardkeep-encrypt object key").derive(OLD)
    encrypted = layer.encode(memoryview(SECRET), Block("name", parameters, 1 << 20, True))
    assert AESGCM(key).decrypt((1 << 20).to_bytes(12), encrypted, b"\1name") == SECRET
    assert layer.begin()[8:] != parameters[8:]


@pytest.mark.parametrize("change", [{"name": "other"}, {"offset": 0}, {"last": True}, {"parameters": None}])
def test_a_block_is_bound_to_its_object_and_position(change):
    layer = EncryptLayer([OLD])
    place = {"name": "name", "parameters": layer.begin(), "offset": 1 << 20, "last": False}
    encrypted = memoryview(layer.encode(memoryview(SECRET), Block(**place)))
    other = place | {field: layer.begin() if value is None else value for field, value in change.items()}
    with pytest.raises(ValueError, match="changed or renamed"):
        layer.decode(encrypted, len(SECRET), Block(**other))


def test_a_change_is_found_in_a_format_without_checksums(tmp_path):
    tensors = {"w": state()["confidential_name"]}
    sk.save(uri := f"hf+encrypt+file://{tmp_path}", tensors, options=keys(OLD))
    path = tmp_path / "model.safetensors"
    whole, block = path.read_bytes(), (1 << 20) + 16
    flipped = whole[:2_000_000] + bytes([whole[2_000_000] ^ 1]) + whole[2_000_001:]
    first, second, third = (slice(8 + n * block, 8 + (n + 1) * block) for n in range(3))
    swapped = whole[: first.stop] + whole[third] + whole[second] + whole[third.stop :]
    for content in (flipped, swapped):
        path.write_bytes(content)
        with pytest.raises(sk.CorruptCheckpointError, match="changed or renamed"):
            sk.read(uri, options=keys(OLD))


def test_a_plain_checkpoint_in_its_place_is_refused(tmp_path):
    sk.save(tmp_path, state())
    with pytest.raises(sk.CheckpointError, match="not saved through the encrypt layer"):
        sk.read(f"encrypt+file://{tmp_path}", options=keys(OLD))


@pytest.mark.parametrize(
    ("prefix", "options", "message"),
    [("encrypt+", keys(NEW), "Wrong key"), ("encrypt+", None, "has no key"), ("", None, "has no key")],
)
def test_a_wrong_or_missing_key_is_no_damage(tmp_path, prefix, options, message):
    train(f"encrypt+file://{tmp_path}", [1, 2], keys(OLD))
    before = stored(tmp_path)
    for call in (
        lambda: sk.read(f"{prefix}file://{tmp_path}/step-2", options=options),
        lambda: train(f"{prefix}file://{tmp_path}", [3], options, keep_last=1),
    ):
        with pytest.raises(sk.CheckpointError, match=message) as raised:
            call()
        assert not isinstance(raised.value, sk.CorruptCheckpointError)
    assert stored(tmp_path) == before


def test_retention_keeps_the_steps_of_a_key_that_it_lacks(tmp_path):
    root = f"encrypt+file://{tmp_path}"
    train(root, [1], keys(OLD))
    train(root, [2], keys(NEW, OLD))
    assert train(root, [3, 4], keys(NEW), keep_last=1)[0] == 2
    assert sorted(path.name for path in tmp_path.glob("step-*")) == ["step-1", "step-4"]


def test_after_a_rotation_no_object_of_the_old_key_is_reused(tmp_path):
    root = f"encrypt+file://{tmp_path}"
    assert train(root, [1, 2, 3], keys(OLD), incremental=True) == (None, [0, 0, 1])
    assert train(root, [4, 5], keys(NEW, OLD), incremental=True) == (3, [0, 1])
    assert_reads(f"{root}/step-4", 4, keys(NEW))


def test_an_incremental_save_does_not_take_plain_objects(tmp_path):
    train(tmp_path / "plain", [1, 2, 3], None, incremental=True)
    sk.save(f"encrypt+file://{tmp_path}/c", state(), base=tmp_path / "plain/step-3", options=keys(OLD))
    assert not any(SECRET in content for content in stored(tmp_path / "c").values())


def test_a_step_can_be_moved_and_the_background_process_has_the_key(tmp_path):
    options = keys(OLD) | {"executor": "process"}
    sk.async_save(f"encrypt+file://{tmp_path}/a", state(), options=options).result()
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert_reads(f"encrypt+file://{tmp_path}/b", options=keys(OLD))


@pytest.mark.parametrize("text", ["{new}\n{old}\n", "\ufeff{new}\r\n\r\n{old}", " {new}, {old} "])
def test_a_key_file_as_editors_save_it(tmp_path, monkeypatch, text):
    sk.save(f"encrypt+file://{tmp_path}/c", state(), options=keys(OLD.hex()))
    (tmp_path / "keys").write_bytes(text.format(new=NEW.hex().upper(), old=OLD.hex()).encode())
    monkeypatch.setenv("SHARDKEEP_ENCRYPT_KEY_FILE", os.fspath(tmp_path / "keys"))
    assert_reads(tmp_path / "c")


@pytest.mark.parametrize("name", ["encrypt_keys", "encrypt_key_file"])
@pytest.mark.parametrize("as_variable", [False, True])
def test_a_bad_key_is_refused_and_not_repeated(tmp_path, monkeypatch, name, as_variable):
    almost = OLD.hex()[:-1]
    if as_variable:
        monkeypatch.setenv(f"SHARDKEEP_{name.upper()}", almost)
    with pytest.raises(sk.CheckpointError, match=f"(?i){name}") as raised:
        sk.save(f"encrypt+file://{tmp_path}", state(), options=None if as_variable else {name: almost})
    assert almost not in f"{raised.value} {raised.value.__cause__}" and not stored(tmp_path)


def test_a_run_with_the_wrong_key_is_neither_empty_nor_damaged(tmp_path):
    root = f"encrypt+file://{tmp_path}/run"
    with sk.Checkpointer(root, options=keys(OLD)) as steps:
        steps.save(1, state(1), {"loss": 1})
    run = sk.Run(root, options=keys(NEW))
    for call in (
        run.steps,
        lambda: next(run.follow(idle=0.1)),
        lambda: run.copy_to(tmp_path / "copy"),
        lambda: sk.read(f"{root}/min:loss", options=keys(NEW)),
    ):
        with pytest.raises(sk.CheckpointError, match="key") as raised:
            call()
        assert not isinstance(raised.value, sk.CorruptCheckpointError | sk.CheckpointNotFoundError)


def test_saving_or_copying_without_the_layer_by_mistake_warns(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match=r"write zstd\+encrypt\+file://runs/a"):
        sk.save("zstd+encrypt+runs/a", state())
    with sk.Checkpointer("encrypt+file://run", options=keys(OLD)) as steps:
        steps.save(1, state(1))
    sk.Run("encrypt+file://run", options=keys(OLD)).copy_to("copy")
    assert "without the encrypt layer" in caplog.text
