"""Transforms in a load, an export and a conversion, judged by the same operations in torch."""

from functools import partial

import msgspec
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardkeep as sk
from benchmarks.harness import MIB, peak_memory
from shardkeep.transforms import Concat, Permute, Rename, Resize, Split, Stack, Transpose, Unstack, invert
from support.models import assert_same

TRANSFORMS = [
    Permute(["*.q", "*.k"], sizes=[-1, 4, 2], order=[0, 2, 1]),
    Concat(["*.q", "*.k", "*.v"], "*.qkv", sizes=[2, 1, 1]),
    Split("*.gate_up", ["*.gate", "*.up"], sizes=[1, 1], dim=1),
    Stack("*.experts.#.w", "*.experts"),
    Transpose("*.experts"),
    Unstack("heads", "head.#", dim=1),
    Rename("*.old", "*.new"),
]
FORMATS = ["native", "hf", "dcp", "torch"]


def published(width=70):
    shapes = {"q": (32, width), "k": (16, width), "v": (16, width), "gate_up": (width, 22), "old": (5, 3)}
    shapes |= {f"experts.{number}.w": (6, width) for number in range(11)}
    generator = torch.Generator().manual_seed(0)
    shapes = {f"layer{n}.{name}": shape for n in range(2) for name, shape in shapes.items()}
    return {
        key: torch.randn(shape, generator=generator) for key, shape in (shapes | {"heads": (7, 2, 9)}).items()
    }


def fused(state):
    def rotary(tensor):
        return tensor.unflatten(0, (-1, 4, 2)).transpose(1, 2).flatten(0, 2)

    result = {f"head.{number}": head for number, head in enumerate(state["heads"].unbind(1))}
    for layer in ("layer0.", "layer1."):
        q, k, v = (state[layer + name] for name in "qkv")
        result[layer + "qkv"] = torch.cat([rotary(q), rotary(k), v])
        result[layer + "gate"], result[layer + "up"] = state[layer + "gate_up"].chunk(2, 1)
        result[layer + "experts"] = torch.stack([state[f"{layer}experts.{n}.w"] for n in range(11)]).mT
        result[layer + "new"] = state[layer + "old"]
    return {key: tensor.contiguous() for key, tensor in result.items()}


def blank(state):
    return {key: torch.full_like(tensor, 7) for key, tensor in state.items()}


@pytest.mark.parametrize("format", FORMATS)
def test_one_description_loads_and_converts_in_both_directions(tmp_path, format):
    before, after = published(), fused(published())
    sk.save(source := f"{format}+file://{tmp_path}/source", before)
    report = sk.load(source, state := blank(after), transforms=TRANSFORMS)
    assert_same(state, after)
    assert report.renamed["layer0.k"] == "layer0.qkv" and report.renamed["layer1.old"] == "layer1.new"
    sk.convert(source, converted := f"{format}+file://{tmp_path}/converted", transforms=TRANSFORMS)
    assert_same(sk.read(converted), after)
    sk.load(converted, state := blank(before), transforms=invert(TRANSFORMS))
    assert_same(state, before)
    sk.verify(converted)


@pytest.mark.parametrize(
    "placements",
    [[Shard(0), Shard(1)], [Replicate(), Shard(0)], [Shard(1), Replicate()], [Shard(0), Shard(0)]],
    ids=str,
)
def test_shards_load_and_export(ranks, tmp_path, placements):
    before = published(width=1030)
    after = fused(before)
    sk.save(tmp_path / "source", before)

    def body(rank):
        mesh = init_device_mesh("cpu", (2, 2))
        for reader in (None, 1):
            state = {key: distribute_tensor(t, mesh, placements) for key, t in blank(after).items()}
            sk.load(tmp_path / "source", state, transforms=TRANSFORMS, reader=reader)
            assert_same(state, after)
        small = {"max_shard_size": "200KB"}
        sk.save(f"hf+file://{tmp_path}/whole", state, transforms=TRANSFORMS, options=small)
        sk.save(f"hf+file://{tmp_path}/shards", state, transforms=TRANSFORMS, options={"consolidate": False})
        sk.async_save(f"hf+file://{tmp_path}/later", state, transforms=TRANSFORMS).result()
        sk.convert(
            tmp_path / "source",
            tmp_path / "together",
            transforms=TRANSFORMS,
            group=torch.distributed.group.WORLD,
        )

    ranks.run(4, body)
    for export in ("whole", "shards", "later"):
        assert_same(sk.read(tmp_path / export), before)
    assert_same(sk.read(tmp_path / "together"), after)


def test_a_worker_process_exports_with_transforms(tmp_path):
    options = {"executor": "process"}
    sk.async_save(
        f"hf+file://{tmp_path}", fused(published()), transforms=TRANSFORMS, options=options
    ).result()
    assert_same(load_file(tmp_path / "model.safetensors"), published())


def test_a_rank_reads_only_its_shard_within_the_budget(ranks, tmp_path):
    sk.save(tmp_path, {name: torch.ones(4096, 2048) * n for n, name in enumerate("qk")})
    transforms = [Permute("q", [-1, 64, 2], [0, 2, 1]), Concat(["q", "k"], "qk")]

    def body(rank):
        state = {"qk": distribute_tensor(torch.ones(8192, 2048), init_device_mesh("cpu", (4,)), [Shard(0)])}
        load = partial(sk.load, tmp_path, state, transforms=transforms)
        size = load().bytes
        assert peak_memory(partial(load, options={"memory_budget": "16MiB"})) <= 16 * MIB
        assert state["qk"].to_local().eq(rank // 2).all()
        return size

    assert max(ranks.run(4, body)) < 17 * MIB


def test_damage_in_a_part_is_found(tmp_path):
    sk.save(tmp_path, published())
    [file] = tmp_path.rglob("*.safetensors")
    data = bytearray(file.read_bytes())
    data[data.index(published()["layer1.k"].numpy().tobytes()) + 9] ^= 1
    file.write_bytes(data)
    with pytest.raises(sk.CorruptCheckpointError, match=r"layer1\.k, fails its checksum"):
        sk.load(tmp_path, blank(fused(published())), transforms=TRANSFORMS)


@pytest.mark.parametrize("scheme", ["fp8 f32", "packed int4 group", "mxfp4"])
def test_quantized_weights_are_transformed(tmp_path, scheme):
    pytest.importorskip("compressed_tensors")
    from backends.formats.quantized.samples import SCHEMES

    sample = SCHEMES[scheme]((256, 384))
    left, right = sample.oracle().mT.chunk(2, -1)
    state = blank({"left": left, "right": right})
    transforms = [Transpose(sample.name), Split(sample.name, ["left", "right"], [1, 1], -1)]
    sk.load(sample.write(tmp_path), state, transforms=transforms)
    assert_same(state, {"left": left, "right": right})


def language_model(vocabulary, seed):
    torch.manual_seed(seed)
    model = nn.ModuleDict(
        {"embed": nn.Embedding(vocabulary, 4), "head": nn.Linear(4, vocabulary, bias=False)}
    )
    model.head.weight = model.embed.weight
    optimizer = torch.optim.Adam(model.parameters())
    model.embed.weight.square().sum().backward()
    return {"model": model, "optimizer": optimizer}


def test_a_grown_vocabulary_keeps_its_new_rows_and_gives_them_no_momentum(tmp_path):
    old, new = language_model(10, 0), language_model(13, 1)
    old["optimizer"].step()
    sk.save(tmp_path / "old", old)
    rows = new["model"].embed.weight[10:].detach().clone()
    with pytest.raises(sk.StateMismatchError, match=r"(?s)not their optimizer state.*exp_avg"):
        sk.load(tmp_path / "old", new, transforms=[Resize("model.embed.weight", 10, 13)])
    grow = [Resize(["model.embed.weight", "*embed.weight.exp_avg*"], 10, 13)]
    sk.load(tmp_path / "old", new, transforms=grow)
    assert_same(new["model"].head.weight, torch.cat([old["model"].embed.weight, rows]))
    [before], [after] = (state["optimizer"].state.values() for state in (old, new))
    assert_same(after["exp_avg"], torch.cat([before["exp_avg"], torch.zeros(3, 4)]))

    sk.convert(tmp_path / "old", tmp_path / "padded", transforms=grow)
    padded = sk.read(tmp_path / "padded")["model"]
    assert padded["head.weight"] is padded["embed.weight"] and not padded["embed.weight"][10:].any()
    sk.load(tmp_path / "padded", again := language_model(10, 2), transforms=invert(grow))
    assert_same(again["model"].state_dict(), old["model"].state_dict())


def test_a_conversion_keeps_values_and_per_rank_state_beside_what_it_transforms(ranks, tmp_path):
    ranks.run(
        2,
        lambda rank: sk.save(
            tmp_path / "a", {"w": published(), "step": 3, "mine": sk.PerRank(torch.tensor(rank))}
        ),
    )
    sk.convert(tmp_path / "a", tmp_path / "b", transforms=TRANSFORMS[1:5])
    state = sk.read(tmp_path / "b")
    assert (state["step"], state["mine"]) == (3, {0: 0, 1: 1}) and state["w"]["layer1.experts"].shape == (
        11,
        70,
        6,
    )


def test_an_unused_part_of_a_split_tensor_is_unexpected_unless_another_rank_takes_it(ranks, tmp_path):
    sk.save(tmp_path, {"model": {"ab": torch.arange(4.0)}})
    split = [Split("model.ab", ["model.a", "model.b"], [1, 1])]
    with pytest.raises(sk.StateMismatchError, match=r"unexpected in the checkpoint: model\.b"):
        sk.load(tmp_path, {"model": {"a": torch.zeros(2)}}, transforms=split)
    sk.load(tmp_path, {"model": {"a": torch.zeros(2)}}, transforms=split, allow_unexpected=["model.b"])

    def stage(rank):
        sk.load(tmp_path, {"model": {"ab"[rank]: (part := torch.zeros(2))}}, transforms=split)
        return part.tolist()

    assert ranks.run(2, stage) == [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    ("transforms", "message"),
    [
        (Rename("a", "b"), "must be a list"),
        ([{"op": "fuse"}], "Invalid value 'fuse'"),
        ([{"op": "rename", "source": "a", "traget": "b"}], "traget"),
        ([Rename("*.old", "new")], r"same number of \*"),
        ([Rename("layer0.odl", "new")], r"no tensor matches 'layer0\.odl'.*layer0\.old"),
        ([Rename("*.q", "*.k")], r"two tensors would have the key layer0\.k"),
        ([Concat(["*.q", "*.old"], "*.x")], r"do not fit each other: float32 \(32, 70\), float32 \(5, 3\)"),
        ([Concat(["*.q", "*.k"], "*.x", sizes=[1, 1])], r"sizes \[32, 16\], in other proportions"),
        ([Split("*.old", ["*.a", "*.b"], [1, 1])], "size 5 cannot be cut"),
        ([Stack("*.experts.*.w", "*.*")], "must have one #"),
        ([Rename("layer1.experts.4.w", "x"), Stack("*.experts.#.w", "*.e")], r"no layer1\.experts\.4\.w"),
        ([Transpose("heads", 0, 3)], "no dimension 3"),
        ([Permute("heads", [2, -1], [1, 0])], "size 7 cannot be unflattened"),
        ([Resize("heads", 8, 9)], "dimension 0 should be 8"),
    ],
)
def test_a_transform_that_does_not_fit_is_refused_before_anything_changes(tmp_path, transforms, message):
    sk.save(tmp_path / "source", published())
    with pytest.raises(sk.CheckpointError, match=message):
        sk.load(tmp_path / "source", state := blank(published()), transforms=transforms)
    assert_same(state, blank(published()))
    with pytest.raises(sk.CheckpointError, match=message):
        sk.convert(tmp_path / "source", tmp_path / "copy", transforms=transforms)
    assert not (tmp_path / "copy").exists()


def test_a_save_says_what_it_cannot_undo(tmp_path):
    with pytest.raises(sk.CheckpointError, match="native format stores a state as it is"):
        sk.save(tmp_path, fused(published()), transforms=TRANSFORMS)
    with pytest.raises(sk.CheckpointError, match="its Concat needs sizes"):
        sk.save(f"hf+file://{tmp_path}", {"ab": torch.ones(2)}, transforms=[Concat(["a", "b"], "ab")])


def test_transforms_are_also_plain_data(tmp_path):
    save_file(published(), tmp_path / "model.safetensors")
    sk.load(tmp_path, state := blank(fused(published())), transforms=msgspec.to_builtins(TRANSFORMS))
    assert_same(state, fused(published()))
