"""Ray Train with two worker processes. An unbroken run is the judge."""

import itertools
import os
import signal
import sys

import pyarrow.fs
import pytest
import ray
import ray.train
import torch
from ray.train.torch import TorchTrainer
from torch.distributed.fsdp import fully_shard

import shardkeep as sk
from shardkeep.integrations.ray import report, restore
from support.steps import folders

DATA = torch.linspace(-1, 1, 6 * 6 * 8).reshape(6, 6, 8).sin()


def loop(settings):
    from shardkeep_backends.formats.native.writer import NativeWriter

    rank, size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 8))
    fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (size,)))
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters(), lr=0.01), "losses": []}
    keywords = {"timeout": 10, "options": settings.get("options")}
    start = 0 if settings.get("forgets") else restore(state, **keywords) or 0
    if settings.get("dies") and rank == 1 and not start:
        write, count = NativeWriter.write, itertools.count(1)

        def write_and_die(*given):
            written = write(*given)
            if next(count) == 3:
                ray.train.get_all_reported_checkpoints(
                    consistency_mode=ray.train.CheckpointConsistencyMode.COMMITTED
                )
                os.kill(os.getpid(), signal.SIGKILL)
            return written

        NativeWriter.write = write_and_die
    for step in range(start + 1, settings.get("steps", 6) + 1):
        batch = DATA[step - 1].chunk(size)[rank]
        (loss := (model(batch) - batch).square().mean()).backward()
        state["optim"].step()
        state["optim"].zero_grad()
        torch.distributed.all_reduce(total := loss.detach())
        state["losses"].append(total.item() / size)
        report(step, state, {"start": start}, background=settings.get("background", True), **keywords)


@pytest.fixture
def fit(tmp_path, offline):
    def fit(name, workers=2, storage=None, **settings):
        if not ray.is_initialized():
            ray.init(num_cpus=4, include_dashboard=False)
        run = ray.train.RunConfig(
            name=name,
            failure_config=ray.train.FailureConfig(max_failures=int(settings.get("dies", 0))),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
            **storage or {"storage_path": str(tmp_path)},
        )
        scaling = ray.train.ScalingConfig(num_workers=workers)
        return TorchTrainer(loop, train_loop_config=settings, scaling_config=scaling, run_config=run).fit()

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    yield fit
    ray.shutdown()


def losses(result):
    return sk.read(result.checkpoint.path, "losses")["losses"]


def test_a_run_resumes_after_a_worker_dies_and_on_other_workers(fit, tmp_path):
    unbroken = losses(fit("unbroken", background=False))
    result = fit("killed", dies=True)
    assert result.metrics["start"] in (1, 2) and losses(result) == unbroken
    assert folders(tmp_path / "killed") == [5, 6]

    fit("resized", steps=3)
    result = fit("resized", workers=3)
    assert result.metrics["start"] == 3 and losses(result) == pytest.approx(unbroken, rel=1e-5)
    with pytest.raises(ray.train.TrainingFailedError, match="Ray already has"):
        fit("resized", workers=1, forgets=True)


def test_in_a_bucket(fit, s3, monkeypatch):
    for name, value in s3.environment.items():
        monkeypatch.setenv(name, value)
    filesystem = pyarrow.fs.S3FileSystem(
        endpoint_override=s3.endpoint,
        access_key=os.environ["AWS_ACCESS_KEY_ID"],
        secret_key=os.environ["AWS_SECRET_ACCESS_KEY"],
        region="us-east-1",
    )
    storage = {"storage_filesystem": filesystem, "storage_path": s3.uri("ray").removeprefix("s3://")}
    fit("run", storage=storage, steps=2, options=s3.options)
    result = fit("run", storage=storage, steps=4, options=s3.options)
    assert result.metrics["start"] == 2
    assert len(sk.read(f"s3://{result.checkpoint.path}", "losses", options=s3.options)["losses"]) == 4
