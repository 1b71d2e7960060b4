"""Mutated files of the formats that other libraries write: Hugging Face, DCP and torch.save."""

import json
import pickle
import zipfile
from collections import Counter, OrderedDict
from contextlib import suppress
from pathlib import PurePosixPath

import msgspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

import shardkeep as sk
from support.hf_folders import INDEX, blank, tensors, write_folder
from support.hostile import campaign, judge, safetensors_header, split_safetensors, tensors_in, unmapped
from support.mutation import mutated, mutated_bytes, mutated_pickle, rezipped
from support.soak import count

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FP8 = torch.float8_e4m3fn


def mutate_header(path, random):
    """The JSON inside the metadata's strings is mutated as JSON too."""
    data = path.read_bytes()
    header, rest = split_safetensors(data)
    nested = [key for key, text in header.get("__metadata__", {}).items() if text.startswith("{")]
    if random.random() < 0.1:
        path.write_bytes(mutated_bytes(data, random, 0, len(data) - len(rest)))
        return
    if nested and random.random() < 0.6:
        key = random.choice(nested)
        header["__metadata__"][key] = json.dumps(mutated(json.loads(header["__metadata__"][key]), random))
    elif random.random() < 0.3:
        # Another shape or dtype for the same bytes passes the checks of the offsets.
        slot = header[random.choice([name for name in header if name != "__metadata__"])]
        size = slot["data_offsets"][1] - slot["data_offsets"][0]
        other = {"dtype": random.choice(["U8", "I8", "F8_E4M3", "BOOL"]), "shape": [1, size]}
        shapes = [slot["shape"][::-1], [1, *slot["shape"]], [*slot["shape"], 1], [1] * 62 + slot["shape"]]
        slot |= random.choice([other, {"shape": random.choice(shapes)}])
    else:
        header = mutated(header, random)
    path.write_bytes(safetensors_header(header) + rest)


def mutate_json(path, random, fields=()):
    path.write_text(json.dumps(mutated(json.loads(path.read_text()), random, fields)))


def test_safetensors_headers_are_read_as_the_library_reads_them(tmp_path):
    path = tmp_path / "model.safetensors"
    state = tensors(count=2) | {"empty": torch.zeros(0, 3), "scalar": torch.tensor(3)}
    save_file(state, path, {"format": "pt", "shardkeep.tied": '{"head":"scalar"}'})

    def check(random):
        ours = judge(tmp_path, random, lambda: blank(state))
        try:
            theirs = load_file(path)
        except (SafetensorError, RuntimeError, TypeError):
            assert isinstance(ours, sk.CheckpointError)
        else:
            assert isinstance(ours, sk.CheckpointError) or dict(tensors_in(ours)) == dict(tensors_in(theirs))
        return ours

    campaign("safetensors header", count(20, 600), tmp_path, lambda r: mutate_header(path, r), check)


def test_indexes_and_configs(tmp_path):
    state = tensors() | {"model.embed_tokens.weight": torch.ones(2, 2)}
    write_folder(tmp_path, state)
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": {"dtype": "float32"}}))

    def mutate(random):
        mutate_json(tmp_path / random.choice([INDEX, INDEX, "config.json"]), random)

    def check(random):
        found = judge(tmp_path, random, lambda: blank(state))
        assert isinstance(found, sk.CheckpointError) or all(torch.equal(found[k], state[k]) for k in found)
        return found

    campaign("index and config", count(10, 250), tmp_path, mutate, check)


def test_per_rank_safetensors_shards(tmp_path):
    w, files = (
        torch.arange(24.0).view(4, 6),
        [f"shard-0000{n}-model-00001-of-00001.safetensors" for n in "12"],
    )
    for number, name in enumerate(files):
        places = json.dumps({"w": {"saved_offsets": [2 * number, 0]}})
        metadata = {"DCP_VERSION": "1.0", "DCP_SHARDING_INFO": places, "shardkeep.shapes": '{"w":[4,6]}'}
        save_file({"w": w.chunk(2)[number]}, tmp_path / name, metadata)
    (tmp_path / "shardkeep-shards.json").write_text(json.dumps({"files": files}))

    def mutate(random):
        if random.random() < 0.1:
            mutate_json(tmp_path / "shardkeep-shards.json", random)
        else:
            mutate_header(tmp_path / random.choice(files), random)

    campaign("per-rank shards", count(10, 250), tmp_path, mutate, lambda r: judge(tmp_path, r))


def codes(*shape):
    return (torch.arange(torch.Size(shape).numel()) % 100).to(torch.uint8).view(shape)


def group(target, format, **weights):
    return {"targets": [target], "format": format, "weights": weights}


QUANTIZED = {
    "fp8": (
        {"quant_method": "fp8", "weight_block_size": [2, 4], "activation_scheme": "dynamic"},
        {"a.weight": codes(3, 8).view(FP8), "a.weight_scale_inv": torch.ones(2, 2)},
    ),
    "compressed-tensors": (
        {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision",
            "config_groups": {
                "a": group("re:a$", "int-quantized", strategy="block", block_structure=[2, 8]),
                "b": group("b", "pack-quantized", num_bits=4, group_size=16, symmetric=False),
                "c": group("Linear", "nvfp4-pack-quantized", num_bits=4, type="float"),
            },
        },
        {
            "a.weight": codes(2, 8).view(torch.int8),
            "a.weight_scale": torch.ones(1, 1),
            "b.weight_packed": codes(2, 8).view(torch.int32),
            "b.weight_scale": torch.ones(2, 1),
            "b.weight_zero_point": codes(1, 4).view(torch.int32),
            "b.weight_shape": torch.tensor([2, 16]),
            "c.weight_packed": codes(2, 8),
            "c.weight_scale": codes(2, 1).view(FP8),
            "c.weight_global_scale": torch.ones(1),
        },
    ),
    "mxfp4": ({"quant_method": "mxfp4"}, {"e_blocks": codes(2, 3, 1, 16), "e_scales": codes(2, 3, 1)}),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        {"a.weight": codes(2, 8), "a.weight_scale": torch.ones(2, 1), "a.weight_scale_2": torch.ones(())},
    ),
}
SETTINGS = {"strategy": "group", "group_size": 8, "block_structure": [4, 4], "symmetric": False}
SETTINGS |= {"sparsity_config": {"format": "dense"}, "transform_config": {}, "kv_cache_scheme": {"a": 1}}
SETTINGS |= {"format": "dense", "expert_dtype": "fp8", "dtype": "float16", "quant_algo": "NVFP4"}


@pytest.mark.parametrize("scheme", QUANTIZED)
def test_quantized_folders(scheme, tmp_path):
    config, stored = QUANTIZED[scheme]
    path = tmp_path / "model.safetensors"
    save_file(stored, path)
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))

    def mutate(random):
        roll, data = random.random(), path.read_bytes()
        if roll < 0.6:
            mutate_json(tmp_path / "config.json", random, SETTINGS)
        elif roll < 0.9:
            mutate_header(path, random)
        else:
            # The data holds shapes too.
            path.write_bytes(mutated_bytes(data, random, len(data) - len(split_safetensors(data)[1])))

    cases = count(6, 125) * (3 if scheme == "compressed-tensors" else 1)
    campaign(f"quantized, {scheme}", cases, tmp_path, mutate, lambda r: judge(tmp_path, r))


def small_state():
    w = torch.arange(6.0).view(2, 3)
    return {
        "m": OrderedDict(w=w, t=w.t()),
        "l": [torch.ones(2)],
        "v": (b"x", {1}, Counter("a"), bytearray(2)),
    }


def mutated_archive(archive, random):
    if random.random() < 0.25:
        return mutated_bytes(archive, random, random.choice([0, archive.index(b"PK\x01\x02")]))
    compression = random.choice([zipfile.ZIP_STORED] * 3 + [zipfile.ZIP_DEFLATED])
    return rezipped(
        archive, lambda n, data: mutated_pickle(data, random) if n == "data.pkl" else data, compression
    )


@pytest.mark.parametrize("store", ["file", "remote"])
def test_torch_save_files(store, tmp_path):
    """A local file is mapped, and any other is read by offsets."""
    path = tmp_path / "state.pt"
    torch.save(small_state(), path)

    def check(random):
        if store == "file":
            return judge(path, random, small_state)
        with unmapped(path) as uri:
            return judge(uri, random, small_state)

    campaign(
        f"torch.save, {store}",
        count(8, 250),
        tmp_path,
        lambda random: path.write_bytes(mutated_archive(path.read_bytes(), random)),
        check,
    )


def test_dcp_metadata(tmp_path):
    dcp.save(small_state(), checkpoint_id=tmp_path, no_dist=True)
    path = tmp_path / ".metadata"
    # The folder's name would make each run's mutations differ.
    metadata = pickle.loads(path.read_bytes())
    metadata.storage_meta.checkpoint_id = PurePosixPath("run")
    path.write_bytes(pickle.dumps(metadata))

    def mutate(random):
        path.write_bytes(mutated_pickle(path.read_bytes(), random))

    campaign("DCP metadata", count(20, 600), tmp_path, mutate, lambda r: judge(tmp_path, r, small_state))


def test_dcp_archives(tmp_path):
    dcp.save(small_state(), checkpoint_id=tmp_path, no_dist=True)

    def mutate(random):
        metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
        place = random.choice(list(metadata.storage_data.values()))
        data = (tmp_path / place.relative_path).read_bytes()
        archive = mutated_archive(data[place.offset : place.offset + place.length], random)
        place.offset, place.length = len(data), len(archive)
        (tmp_path / place.relative_path).write_bytes(data + archive)
        (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))

    campaign("DCP archive", count(6, 200), tmp_path, mutate, lambda r: judge(tmp_path, r, small_state))


def test_the_ledger_in_our_dcp_folders(tmp_path):
    sk.save(f"dcp+file://{tmp_path}", small_state())

    def mutate(random):
        metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
        extension = msgspec.msgpack.decode(metadata.shardkeep[9:])
        with suppress(OverflowError):
            body = b"\x01" + msgspec.msgpack.encode(
                mutated(extension, random, {"kind": "own", "alias": ["l", 0]})
            )
            metadata.shardkeep = xxhash.xxh3_64_digest(body) + body
        (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))

    campaign("DCP extension", count(12, 300), tmp_path, mutate, lambda r: judge(tmp_path, r, small_state))
