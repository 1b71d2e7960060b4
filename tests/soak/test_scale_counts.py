"""Ten times the tensors, keys and steps cost ten times as much."""

import json
import shutil

import pytest
import torch

import shardkeep as sk
from support.growth import Growth
from support.hf_folders import INDEX
from support.hostile import safetensors_header

QUICK = (8, 24, 120)


def small_tensors(count, fill=True):
    rows = torch.arange(count * 16.0).view(count, 16) if fill else torch.zeros(count, 16)
    return {f"layers.{n // 8}.w{n % 8}": row for n, row in enumerate(rows)}


def assert_same(found, expected):
    assert torch.equal(torch.stack([found[key] for key in expected]), torch.stack([*expected.values()]))


@pytest.mark.parametrize("format", ["native", "hf", "torch", "dcp"])
def test_tensors(format, tmp_path):
    long = (20_000, 200_000) if format == "native" else (2_000, 20_000)
    growth = Growth(f"Tensors, {format}", QUICK, long)
    for count in growth:
        state, blank = small_tensors(count), small_tensors(count, fill=False)
        shutil.rmtree(tmp_path)
        uri = f"{format}+file://{tmp_path}/saved"
        growth.measure("save", sk.save, uri, state)
        growth.measure("load", sk.load, uri, blank)
        assert_same(blank, state)
        growth.measure("verify", sk.verify, uri)
        other = "hf" if format == "native" else "native"
        growth.measure(f"convert to {other}", sk.convert, uri, f"{other}+file://{tmp_path}/copy")


def test_optimizers_values_and_per_rank_state(tmp_path):
    def make(count, fill):
        model = torch.nn.ParameterDict({str(n): torch.full((2,), n * fill) for n in range(count)})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for parameter in model.values() if fill else ():
            optimizer.state[parameter]["momentum_buffer"] = parameter.detach().clone()
        return {
            "model": model,
            "optim": optimizer,
            "values": {n: {"t": torch.ones(1), "v": [n * fill]} for n in range(count)},
            "mine": {n: sk.PerRank(n * fill) for n in range(count)},
        }

    growth = Growth("Parameters, each with a value and per-rank state", (4, 16, 120), (500, 5_000))
    for count in growth:
        growth.measure("save", sk.save, tmp_path, make(count, 1.0), overwrite=True)
        blank = make(count, 0.0)
        growth.measure("load", sk.load, tmp_path, blank)
        assert blank["mine"][count - 1].value == blank["values"][count - 1]["v"][0] == count - 1
        assert growth.measure("read", sk.read, tmp_path)["mine"][count - 1] == {0: count - 1}


def test_objects(tmp_path, monkeypatch):
    """Each top-level subtree has an object of its own, unless it is tiny."""
    monkeypatch.setattr("shardkeep_backends.formats.native.bundles._TINY", 1)
    growth = Growth("Objects", (40, 80, 400), (500, 5_000))
    for count in growth:
        state = {n: {"a": torch.full((1,), n), "b": torch.ones(1)} for n in range(count)}
        growth.measure("save", sk.save, "memory://objects", state, overwrite=True)
        torch.testing.assert_close(growth.measure("read", sk.read, "memory://objects"), state)
    sk.save("memory://objects", {}, overwrite=True)


def write_experts(folder, keys, *, quantized):
    """DeepSeek-V3's names in its 163 files, with weights of 2 by 4 elements that each equal 2."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    parts = {"weight": ("BF16", [2, 4], b"\x00\x40" * 8)}
    if quantized:
        parts = {
            "weight": ("F8_E4M3", [2, 4], b"\x38" * 8),
            "weight_scale_inv": ("F32", [1, 1], b"\0\0\0\x40"),
        }
        config = {"quant_method": "fp8", "weight_block_size": [128, 128], "activation_scheme": "dynamic"}
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    modules = [
        f"model.layers.{n // 768}.mlp.experts.{n // 3 % 256}.{('gate', 'up', 'down')[n % 3]}_proj"
        for n in range(keys // len(parts))
    ]
    weight_map, each = {}, 552 // len(parts)
    for start in range(0, len(modules), each):
        file, header, data = f"part-{start}.safetensors", {}, bytearray()
        for module in modules[start : start + each]:
            for name, (dtype, shape, content) in parts.items():
                span = [len(data), len(data) + len(content)]
                header[f"{module}.{name}"] = {"dtype": dtype, "shape": shape, "data_offsets": span}
                data += content
        (folder / file).write_bytes(safetensors_header(header) + data)
        weight_map |= dict.fromkeys(header, file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return [f"{module}.weight" for module in modules]


def failure(kind, call, *arguments, **keywords):
    with pytest.raises(kind) as caught:
        call(*arguments, **keywords)
    return str(caught.value)


@pytest.mark.parametrize("quantized", [False, True], ids=["hf", "hfq"])
def test_an_index_of_deepseek_size(quantized, tmp_path):
    growth = Growth(f"Keys in an index, {'FP8' if quantized else 'BF16'}", (72, 144, 360), (9_000, 90_000))
    for keys in growth:
        names = write_experts(folder := tmp_path / "experts", keys, quantized=quantized)
        assert len(growth.measure("inspect", sk.inspect, folder).tensors) == len(names)

        ours = {name.replace("mlp", "moe"): name for name in names[::12]}
        state = {
            "model": {key.removeprefix("model."): torch.zeros(2, 4, dtype=torch.bfloat16) for key in ours}
        }
        rename, others = {old: new for new, old in ours.items()}, sorted(set(names) - {*ours.values()})
        growth.measure(
            "load a twelfth, renamed", sk.load, folder, state, rename=rename, allow_unexpected=others
        )
        assert all((tensor == 2).all() for tensor in state["model"].values())
        message = growth.measure("mismatch error", failure, sk.StateMismatchError, sk.load, folder, state)
        assert message.count("\n") == len(names) + len(ours)

        globs = [name.replace("gate_proj.weight", "*") for name in names[::36]]
        assert len(growth.measure("read a twelfth by globs", sk.read, folder, globs)) == 3 * len(globs)
        misspelt = names[3].replace("experts", "expert")
        message = growth.measure("misspelt key", failure, sk.StateMismatchError, sk.read, folder, misspelt)
        assert f"Did you mean {names[3]!r}" in message

        growth.measure("export", sk.convert, folder, f"hf+file://{tmp_path}/export", overwrite=True)
        assert (sk.read(tmp_path / "export", names[-1])[names[-1]] == 2).all()


def test_steps(tmp_path):
    state = {"w": torch.ones(4)}

    def run(root, steps, **retention):
        with sk.Checkpointer(root, **retention) as checkpointer:
            for step in steps:
                checkpointer.save(step, state)

    def look(root, verb, *arguments):
        with sk.Checkpointer(root) as checkpointer:
            return getattr(checkpointer, verb)(*arguments)

    # Each save lists the root once, so a run that keeps all its steps does grow a little faster.
    growth = Growth("Steps", (4, 6, 12), (30, 300), tolerance=1.2)
    for count in growth:
        root = tmp_path / "run"
        shutil.rmtree(root, ignore_errors=True)
        growth.measure("save all, keep_last=3", run, root, range(count), keep_last=3)
        shutil.rmtree(root)
        growth.measure("save all, keep all", run, root, range(count))
        assert growth.measure("steps", look, root, "steps") == list(range(count))
        assert growth.measure("restore", look, root, "restore", state) == count - 1
        growth.measure("prune to 3", run, root, [count], keep_last=3)
        assert look(root, "steps") == [count - 2, count - 1, count]
