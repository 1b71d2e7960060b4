"""The pause of one checkpoint and the time of a resume in each trainer, beside its own checkpointing.

Two ranks train a float32 model with AdamW, whose state is 1 GiB in all. Each way of saving runs in new
processes. It needs the packages of `make trainers`.
"""

import logging
import os
import statistics
import tempfile
import time
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy
import torch
import torch.distributed as dist
from torch import nn

import shardkeep as sk
from benchmarks.harness import GIB, REPEATS, on_ranks, report, scratch
from support.launch import as_torchrun

OURS = "shardkeep"
OVERLAPPED = "shardkeep, overlapped"
OPTIONS = {OURS: {}, OVERLAPPED: {"staging": "overlapped"}}
BATCHES = torch.randn(8, 2048)


def network():
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(21)))


class Resumed(Exception):
    """Stops a resumed trainer before its first step."""


def start_clock():
    os.sync()
    # Writing to 3 GiB and freeing it gives the next allocations pages that are in RAM. A virtual machine
    # hands idle pages back to its host, and getting them again takes up to 3 s a GiB.
    if dist.get_rank() == 0:
        numpy.ones(3 * GIB, numpy.uint8)
    dist.barrier()
    return time.perf_counter()


def seconds_since(start):
    """The seconds of the slowest rank."""
    dist.all_reduce(seconds := torch.tensor(time.perf_counter() - start), dist.ReduceOp.MAX)
    return seconds.item()


def timed(work):
    start = start_clock()
    with suppress(Resumed):
        work()
    return seconds_since(start)


def time_pauses(save, finish):
    """Each save finishes before the next one starts."""
    pauses = []
    for number in range(REPEATS + 1):
        pauses.append(timed(partial(save, number)))
        finish()
    return pauses


def summary(pauses, prepare_resume):
    """The first pause, the median of the later ones, and the median resume."""
    resumes = [timed(prepare_resume()) for _ in range(REPEATS + 1)]
    return pauses[0], statistics.median(pauses[1:]), statistics.median(resumes[1:])


def measure(save, finish, prepare_resume):
    return summary(time_pauses(save, finish), prepare_resume)


def start():
    as_torchrun()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)


def torchtitan(rank, folder, mode):
    start()
    from support import titan

    if rank == 0:
        titan.write_assets(folder / "assets")
    dist.barrier()
    os.environ["HF_DATASETS_CACHE"] = str(folder / "cache")
    settings = {
        "interval": 1,
        "keep_latest_k": 2,
        "async_mode": "disabled" if mode in (OURS, "default") else mode,
    }
    config = titan.llama(folder / "assets", folder, layers=104, **settings)
    if mode == OURS:
        from shardkeep.integrations.torchtitan import attach

        attach(config)
    manager = titan.manager_of(config.build())

    def save(number):
        manager.save(number + 1)
        manager.maybe_wait_for_staging()

    return measure(save, manager.maybe_wait_for_saving, lambda: manager.load)


def lightning(rank, folder, mode):
    start()
    from lightning import LightningModule, Trainer
    from lightning.pytorch.plugins.io import AsyncCheckpointIO

    from shardkeep.integrations.lightning import attach

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_batch_end(self, *_):
            pauses.extend(time_pauses(lambda n: self.trainer.save_checkpoint(folder / f"{n}.ckpt"), finish))

    def make():
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        plugins = [AsyncCheckpointIO()] if mode == "async" else []
        trainer = Trainer(
            accelerator="cpu",
            strategy="ddp",
            devices=2,
            max_steps=1,
            plugins=plugins,
            enable_checkpointing=False,
            **quiet,
        )
        return attach(trainer, options=OPTIONS[mode]) if mode in OPTIONS else trainer

    def resume():
        fresh, module = make(), Module()
        return lambda: fresh.fit(module, loader, ckpt_path=folder / f"{REPEATS}.ckpt")

    def finish():
        sk.wait()
        trainer.strategy.checkpoint_io.teardown()

    trainer, loader, pauses = make(), torch.utils.data.DataLoader(BATCHES), []
    trainer.fit(Module(), loader)
    return summary(pauses, resume)


def transformers(rank, folder, mode):
    start()
    from transformers import (
        LlamaConfig,
        LlamaForCausalLM,
        PrinterCallback,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    from shardkeep.integrations.transformers import attach

    pauses = []

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_, **__):
            if len(pauses) > REPEATS:
                raise Resumed

        def on_step_end(self, *_, **__):
            self.start = start_clock()

        def on_save(self, *_, **__):
            pauses.append(seconds_since(self.start))
            if mode in OPTIONS:
                trainer._run.checkpointer.wait()

    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 6, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=6000, **sizes))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(6000, (64, 4))]

    def make():
        steps = {"max_steps": REPEATS + 2, "save_steps": 1, "save_total_limit": 2}
        arguments = TrainingArguments(
            str(folder), per_device_train_batch_size=1, use_cpu=True, report_to=[], disable_tqdm=True, **steps
        )
        made = Trainer(model, arguments, train_dataset=data, callbacks=[Stopwatch()])
        made.remove_callback(PrinterCallback)
        return attach(made, options=OPTIONS[mode]) if mode in OPTIONS else made

    with suppress(Resumed):
        (trainer := make()).train()
    return summary(pauses, lambda: partial(make().train, True))


def accelerate(rank, folder, mode):
    start()
    from accelerate import Accelerator

    from shardkeep.integrations.accelerate import attach

    accelerator = Accelerator(cpu=True)
    if mode.startswith(OURS):
        attach(accelerator, background=mode in OPTIONS, options=OPTIONS.get(mode))
    model = network()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.backward(model(BATCHES).square().mean())
    optimizer.step()
    return measure(
        lambda number: accelerator.save_state(folder / str(number)),
        sk.wait,
        lambda: lambda: accelerator.load_state(str(folder / str(REPEATS))),
    )


def _ray_worker(settings):
    import ray.train

    from shardkeep.integrations import ray as adapter

    mode, model = settings["mode"], network()
    optimizer = torch.optim.AdamW(model.parameters())
    model(BATCHES).square().mean().backward()
    optimizer.step()
    state, modes = {"model": model, "optim": optimizer}, ray.train.CheckpointUploadMode

    def save(number):
        if mode == OURS:
            adapter.report(number, state)
            return
        checkpoint = None
        if dist.get_rank() == 0:
            local = tempfile.mkdtemp(dir=settings["folder"])
            torch.save({key: item.state_dict() for key, item in state.items()}, f"{local}/state.pt")
            checkpoint = ray.train.Checkpoint.from_directory(local)
        upload = modes.ASYNC if mode == "async" else modes.SYNC
        ray.train.report({}, checkpoint, f"step-{number}", upload, delete_local_checkpoint_after_upload=True)

    def load():
        if mode == OURS:
            adapter.restore(state)
            return
        with ray.train.get_all_reported_checkpoints()[-1].checkpoint.as_directory() as local:
            for key, saved in torch.load(f"{local}/state.pt").items():
                state[key].load_state_dict(saved)

    seconds = measure(save, ray.train.get_all_reported_checkpoints, lambda: load)
    Path(settings["folder"], f"seconds-{dist.get_rank()}").write_text(" ".join(map(str, seconds)))


def ray_train(folder, mode):
    os.environ.update(
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0", GLOO_SOCKET_IFNAME="lo"
    )
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), os.environ["PYTHONPATH"]])
    import ray.train.torch

    if not ray.is_initialized():
        ray.init(num_cpus=3, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    ray.train.torch.TorchTrainer(
        _ray_worker,
        train_loop_config={"mode": mode, "folder": str(folder)},
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig("run", str(folder), checkpoint_config=ray.train.CheckpointConfig(2)),
    ).fit()
    return tuple(map(float, (folder / "seconds-0").read_text().split()))


TRAINERS = {
    torchtitan: ["default", "async"],
    lightning: [OVERLAPPED, "default", "async"],
    transformers: [OVERLAPPED, "default"],
    accelerate: [OVERLAPPED, f"{OURS}, blocking", "default"],
    ray_train: ["default", "async"],
}


def main():
    chosen = os.environ.get("BENCH_TRAINERS", "").split()
    for trainer, others in TRAINERS.items():
        if chosen and trainer.__name__ not in chosen:
            continue
        results = {}
        for mode in (OURS, *others):
            with scratch() as folder:
                results[mode] = (
                    trainer(folder, mode) if trainer is ray_train else on_ranks(2, trainer, folder, mode)
                )
        targets = {name: target for name, target in (("default", 3), ("async", 1)) if name in others}
        for column, (title, goals) in enumerate(
            [("first pause", None), ("pause", targets), ("resume", None)]
        ):
            report(
                f"{trainer.__name__}: {title}", {mode: row[column] for mode, row in results.items()}, goals
            )
