"""Runs the real `Trainer` of torchtitan 0.3 or 0.4 on CPU ranks.

torchtitan supports only accelerators, so its device module and its attention kernel are replaced.
"""

import dataclasses
import functools
import json
import random
import sys
import types
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp import FSDPModule

IS_0_3 = version("torchtitan").startswith("0.3.")
FIELD = "checkpoint" if IS_0_3 else "checkpointer"
WORDS = 2000
LENGTH = 32


class _Device:
    def __getattr__(self, name):
        answers = {
            "get_device_name": "cpu",
            "get_device_properties": types.SimpleNamespace(total_memory=1 << 34, name="cpu"),
            "memory_stats": {},
            "device_count": 8,
        }
        return lambda *_, **__: answers.get(name, 0)


def _use_plain_attention(kernel):
    # torchtitan shards the arguments by their names, so the signature is kept.
    @functools.wraps(kernel.forward)
    def forward(self, q, k, v, *, scale=None, enable_gqa=False, **_):
        q, k, v = (tensor.transpose(-3, -2) for tensor in (q, k, v))
        keywords = {"is_causal": True, "scale": scale, "enable_gqa": enable_gqa}
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, **keywords).transpose(-3, -2)

    kernel.forward = forward


@functools.cache
def run_on_cpu():
    # 0.4 imports its chat templates, which need OpenAI's client and are not used here.
    sys.modules.update(dict.fromkeys(("renderers", "renderers.configs"), mock.MagicMock()))
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", _Device()
    utils.get_local_device = lambda: torch.device("cpu")
    from torchtitan import trainer
    from torchtitan.distributed import utils as distributed
    from torchtitan.models.common import attention, decoder

    distributed.set_pg_timeouts = lambda **_: None
    trainer.time = types.SimpleNamespace(**vars(trainer.time) | {"sleep": lambda _: None})
    # gloo cannot scale inside a reduction.
    FSDPModule.set_gradient_divide_factor = lambda module, _: module.set_force_sum_reduction_for_comms(True)
    if IS_0_3:
        _use_plain_attention(attention.FlexAttention)
        decoder.Decoder.get_attention_masks = lambda *_, **__: None
    else:
        _use_plain_attention(attention.FlexInnerAttention)
        attention.FlexInnerAttention.Config.build_attention_metadata = lambda *_, **__: None


def write_assets(folder):
    """A tokenizer and a corpus of random words."""
    vocabulary = {"<s>": 0, "</s>": 1} | {f"w{n}": n for n in range(2, WORDS)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="</s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    Path(folder, "data").mkdir(parents=True)
    tokenizer.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    draw = random.Random(0)
    texts = (" ".join(f"w{draw.randrange(2, 300)}" for _ in range(50)) for _ in range(400))
    Path(folder, "data/data.json").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return folder


def llama(assets, dump_folder, *, steps=6, tensor_parallel=1, layers=2, **checkpoint):
    """The config of a small Llama, with torchtitan's own checkpoint manager and these settings for it."""
    run_on_cpu()
    from torchtitan.components.checkpointer import CheckpointManager

    config = (_llama_0_3 if IS_0_3 else _llama_0_4)(assets, tensor_parallel, layers)
    config.hf_assets_path, config.dump_folder = str(assets), str(dump_folder)
    config.training.steps, config.training.mixed_precision_param = steps, "float32"
    config.training.disable_cuda_graphs = True
    config.debug.seed, config.metrics.log_freq = 0, 1
    setattr(config, FIELD, CheckpointManager.Config(**({"enable": True} if IS_0_3 else {}), **checkpoint))
    return config


def _repeat_layers(model, count):
    model.layers = [model.layers[n % len(model.layers)] for n in range(count)]


def _llama_0_3(assets, tensor_parallel, layers):
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    config = llama3_debugmodel()
    _repeat_layers(config.model_spec.model, layers)
    config.dataloader.dataset_path = f"{assets}/data"
    config.training.seq_len, config.training.local_batch_size = LENGTH, 2
    config.activation_checkpoint = None
    config.parallelism.tensor_parallel_degree = tensor_parallel
    config.parallelism.spmd_backend = "partial_dtensor"
    return config


def _llama_0_4(assets, tensor_parallel, layers):
    from torchtitan.components import data, loss, optim
    from torchtitan.components.data.text_datasets import DATASETS
    from torchtitan.config import TrainingConfig
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.llama3 import build_model_config
    from torchtitan.trainer import Trainer

    parallelism = ParallelismConfig(tensor_parallel_degree=tensor_parallel)
    model = build_model_config("debugmodel", seq_len=LENGTH, attn_backend="flex", parallelism=parallelism)
    model.local_compile_regions = []
    _repeat_layers(model, layers)
    files = {"data_files": f"{assets}/data/data.json"}
    source = dataclasses.replace(DATASETS["c4_test"].source, load_dataset_kwargs=files)
    dataset = data.ConcatThenSplitPackingConfig(
        dataset=dataclasses.replace(DATASETS["c4_test"], source=source)
    )
    adam = optim.OptimizersContainer.Config(optimizers=[optim.AdamW.Config(pattern=".*", lr=8e-4)])
    return Trainer.Config(
        model=model,
        parallelism=parallelism,
        loss=loss.CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        optim=optim.Optim.Config(
            optimizer=adam, lr_scheduler=optim.LRSchedulersContainer.Config(warmup_steps=2)
        ),
        training=TrainingConfig(num_tokens_per_microbatch_per_dp_rank=2 * LENGTH, max_context_length=LENGTH),
        dataloader=data.GrainDataLoader.Config(dataset=dataset),
        activation_remat=None,
    )


def manager_of(trainer):
    return getattr(trainer, "engine", trainer).checkpointer


def train(config):
    """Train as torchtitan's `main` does. Return the trainer, and the loss of each step."""
    trainer, losses = config.build(), {}
    log = trainer.metrics_processor.log
    trainer.metrics_processor.log = lambda step, loss, *rest, **named: (
        losses.update({step: float(loss)}),
        log(step, loss, *rest, **named),
    )
    try:
        trainer.train()
    finally:
        trainer.close()
    return trainer, losses


def gather_on_cpu():
    """torch-checkpointing gathers its metadata through CUDA, which this replaces."""
    from torch_checkpointing.metadata_manager import DefaultMetadataManager

    def gather(self, data, process_group=None):
        gathered = [None] * torch.distributed.get_world_size(process_group)
        torch.distributed.all_gather_object(gathered, data, process_group)
        return dict(enumerate(gathered))

    DefaultMetadataManager._all_gather_pickled_data = gather


def torch_checkpointing_config(**settings):
    """The config of 0.4's other manager, with blocking saves, since it stages only through CUDA."""
    from torchtitan.components.checkpointer import torch_checkpointing as manager

    gather_on_cpu()
    manager._async_save_config = manager._sync_save_config
    # Not every file system takes direct I/O.
    storage = manager.LocalFileSystemStorageConfig(use_direct_io=False)
    manager._default_backend_config = functools.partial(
        _with_storage, manager._default_backend_config, storage
    )
    manager.TorchCheckpointingManager._should_prewarm = lambda _: False
    manager.TorchCheckpointingManager._maybe_wait_for_staging = lambda _: None
    return manager.TorchCheckpointingManager.Config(**settings)


def _with_storage(make_config, storage, *arguments, **keywords):
    return make_config(*arguments, **keywords | {"storage_config": storage})
