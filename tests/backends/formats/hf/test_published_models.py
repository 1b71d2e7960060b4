"""Published models go from the Hub into a sharded job and out again, and transformers sees no difference."""

import shutil

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardkeep as sk
from support.hf_folders import logits, pretrained, read_folder

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"


def sharded(name, with_tp):
    """The model with no weights yet, in FSDP2 over four ranks, or in FSDP2 over tensor parallelism."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    blocks = model.model.layers if name == SMOL else model.transformer.h
    mesh = init_device_mesh("cpu", (2, 2) if with_tp else (4, 1), mesh_dim_names=("dp", "tp"))
    for block in blocks:
        if with_tp and name == SMOL:
            plan = {
                "gate_proj": ColwiseParallel(),
                "up_proj": ColwiseParallel(),
                "down_proj": RowwiseParallel(),
            }
            parallelize_module(block.mlp, mesh["tp"], plan, src_data_rank=None)
        elif with_tp:
            # GPT-2's Conv1D is a transposed Linear, which the ready-made styles don't take.
            for layer, dim in ((block.mlp.c_fc, 1), (block.mlp.c_proj, 0)):
                weight = distribute_tensor(layer.weight, mesh["tp"], [Shard(dim)], src_data_rank=None)
                layer.weight = torch.nn.Parameter(weight)
        fully_shard(block, mesh=mesh["dp"])
    return fully_shard(model, mesh=mesh["dp"]).to_empty(device="cpu")


@pytest.mark.parametrize("name", [SMOL, GPT2])
def test_from_the_hub_through_fsdp2_and_tp_to_disk_and_s3(ranks, s3, tmp_path, name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # Each model takes the other way, so that both layouts meet both stores.
    bucket = s3.uri()
    uris = [f"hf+file://{tmp_path}/disk", f"hf+{bucket}"][:: 1 if name == SMOL else -1]

    def body(rank):
        for with_tp, uri in enumerate(uris):
            model = sharded(name, with_tp)
            report = sk.load(f"hf://{name}", model, allow_unexpected=["*.attn.bias"])
            assert report.tied == ("lm_head.weight",)
            options = {"max_shard_size": "80MB", "side_files": f"hf://{name}"}
            sk.save(uri, model, options=options | (s3.options if "s3:" in uri else {}))

    ranks.run(4, body, timeout=280)
    s3.filesystem().get(f"{bucket}/", str(tmp_path / "s3"), recursive=True)
    s3.filesystem().rm(bucket, recursive=True)
    expected = logits(AutoModelForCausalLM.from_pretrained(name))
    for folder in (tmp_path / "disk", tmp_path / "s3"):
        assert "lm_head.weight" not in read_folder(folder)
        assert torch.equal(logits(pretrained(folder)), expected)
    text = "Checkpoints, kept."
    assert AutoTokenizer.from_pretrained(folder)(text) == AutoTokenizer.from_pretrained(name)(text)
    shutil.rmtree(tmp_path)
