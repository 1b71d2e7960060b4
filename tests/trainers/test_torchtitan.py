"""torchtitan's real `Trainer`. Runs with its own checkpoint manager are the judge."""

import json
import shutil
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import shardkeep as sk
from support import titan
from support.launch import as_torchrun, kill_in_save
from support.ranks import RankPool
from support.steps import corrupt, folders

only_0_4 = pytest.mark.skipif(titan.IS_0_3, reason="torchtitan 0.3 does not have this")


@dataclass
class Job:
    assets: Path
    folder: Path
    manager: str = "shardkeep"
    steps: int = 6
    tensor_parallel: int = 1
    settings: dict = field(default_factory=dict)
    keywords: dict = field(default_factory=lambda: {"timeout": 10})

    @property
    def root(self):
        return self.folder / "checkpoint"

    def config(self):
        settings = {"interval": 2, "last_save_model_only": False} | self.settings
        config = titan.llama(
            self.assets, self.folder, steps=self.steps, tensor_parallel=self.tensor_parallel, **settings
        )
        if self.manager == "torch-checkpointing":
            config.checkpointer = titan.torch_checkpointing_config(**settings)
        elif self.manager == "shardkeep":
            from shardkeep.integrations.torchtitan import attach

            attach(config, **self.keywords)
        return config


def train(rank, job):
    as_torchrun()
    return titan.train(job.config())[1]


def refusal(rank, job):
    with pytest.raises(Exception) as raised:
        train(rank, job)
    return raised.type, str(raised.value)


def loaded_weights(rank, job):
    as_torchrun()
    manager = titan.manager_of(job.config().build())
    assert manager.load()
    return {key: tensor.full_tensor() for key, tensor in manager.states["model"].state_dict().items()}


def since(step, losses):
    return {number: loss for number, loss in losses.items() if number > step}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    return titan.write_assets(tmp_path_factory.mktemp("assets"))


@pytest.fixture
def job(assets, tmp_path):
    return Job(assets, tmp_path / "run")


@pytest.fixture
def stock(ranks, assets, tmp_path_factory, runs={}):  # noqa: B006
    """The root and the losses of one unbroken run with torchtitan's own manager, which all tests share."""
    if not runs:
        run = Job(assets, tmp_path_factory.mktemp("stock"), "dcp")
        runs.update(root=run.root, losses=ranks.run(2, train, run)[0])
    return runs["root"], runs["losses"]


def test_a_killed_run_resumes_exactly(ranks, job, stock):
    job = replace(job, settings={"interval": 1, "keep_latest_k": 2})
    kill_in_save(ranks, 2, 4, train, job)
    assert ranks.run(2, train, job)[0] == since(3, stock[1])
    assert folders(job.root) == [5, 6]


def test_the_loader_follows_a_change_of_tensor_parallelism(ranks, job, stock):
    ranks.run(2, train, job)
    wider = replace(job, tensor_parallel=2, settings={"load_step": 2})
    assert ranks.run(4, train, wider)[0] == pytest.approx(since(2, stock[1]), rel=1e-5)
    back = replace(job, settings={"load_step": 4})
    assert ranks.run(2, train, back)[0] == pytest.approx(since(4, stock[1]), rel=1e-5)


def test_another_data_parallel_degree_needs_the_loader_excluded(ranks, job, stock, tmp_path):
    ranks.run(2, train, job)
    settings = {"load_step": 4, "load_only": True}
    assert "degree" in ranks.run(3, refusal, replace(job, settings=settings))[0][1]
    settings["exclude_from_loading"] = ["dataloader"]
    theirs = replace(job, folder=stock[0].parent, manager="dcp", settings=settings)
    assert ranks.run(4, train, replace(job, settings=settings))[0] == ranks.run(4, train, theirs)[0]


def test_a_run_that_dcp_began_goes_on(ranks, job, stock):
    shutil.copytree(stock[0] / "step-2", job.root / "step-2")
    job = replace(job, settings={"interval": 1, "keep_latest_k": 2}, keywords={"background": False})
    assert ranks.run(2, train, job)[0] == since(2, stock[1])
    assert folders(job.root) == [2, 5, 6]


@only_0_4
@pytest.mark.parametrize("size, tensor_parallel", [(2, 1), (4, 2)])
def test_a_run_that_torch_checkpointing_began_goes_on(ranks, job, size, tensor_parallel):
    # torch-checkpointing hangs if only some of the processes have run it before.
    with closing(RankPool()) as fresh:
        theirs = replace(job, manager="torch-checkpointing", tensor_parallel=tensor_parallel)
        losses = fresh.run(size, train, theirs)[0]
    sk.verify(job.root / "step-6")
    for step in folders(job.root)[1:]:
        shutil.rmtree(job.root / f"step-{step}")
    exactness = 0 if tensor_parallel == 1 else 1e-5
    assert ranks.run(2, train, job)[0] == pytest.approx(since(2, losses), rel=exactness, abs=0)


def test_a_damaged_step_is_passed_over(ranks, job, stock):
    ranks.run(2, train, job)
    corrupt(job.root, 6)
    assert ranks.run(2, train, job)[0] == since(4, stock[1])


def test_the_last_save_has_only_the_model_in_the_export_dtype(ranks, job, tmp_path):
    job = replace(job, steps=3, settings={"last_save_model_only": True, "export_dtype": "bfloat16"})
    theirs = replace(job, folder=tmp_path / "stock", manager="dcp")
    for each in (job, theirs):
        ranks.run(2, train, each)
    dcp_to_torch_save(theirs.root / "step-3", tmp_path / "stock.pt")
    assert_same(sk.read(job.root), torch.load(tmp_path / "stock.pt"))
    kind, message = ranks.run(2, refusal, replace(job, steps=6))[0]
    assert kind is sk.CheckpointError and "step-3 holds only the model" in message
    assert folders(job.root) == [2, 3]


@pytest.mark.parametrize("model_only", [True, False])
def test_an_initial_checkpoint(ranks, job, stock, tmp_path, model_only):
    native = sk.convert(stock[0] / "step-2", tmp_path / "native").uri.removeprefix("file://")
    settings = {"initial_load_model_only": model_only, "load_only": True}
    theirs = replace(job, manager="dcp", settings=settings | {"initial_load_path": str(stock[0] / "step-2")})
    ours = replace(job, settings=settings | {"initial_load_path": native})
    assert ranks.run(2, train, ours)[0] == ranks.run(2, train, theirs)[0] != stock[1]
    assert not job.root.exists()


def test_a_seed_checkpoint(ranks, job):
    def seed(rank):
        as_torchrun()
        config = replace(job, settings={"last_save_model_only": True}).config()
        config.debug.seed = 5
        titan.manager_of(config.build()).save(0, last_step=True)

    ranks.run(1, seed)
    assert_same(ranks.run(2, loaded_weights, job)[0], sk.read(job.root / "step-0"))
    assert list(ranks.run(2, train, replace(job, steps=2))[0]) == [1, 2]


def test_hugging_face_export_and_import(ranks, job, assets, tmp_path):
    job = replace(job, steps=2, settings={"last_save_model_only": True, "last_save_in_hf": True})
    theirs = replace(job, folder=tmp_path / "stock", manager="dcp")
    ranks.run(2, train, theirs)
    [single] = (theirs.root / "step-2").glob("*.safetensors")
    published = load_file(single)

    # The index among the assets chooses the file of each tensor.
    job = replace(job, assets=shutil.copytree(assets, tmp_path / "assets"))
    files = {key: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, key in enumerate(published)}
    (job.assets / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    ranks.run(2, train, job)
    for name in set(files.values()):
        assert_same(
            load_file(job.root / "step-2" / name), {k: t for k, t in published.items() if files[k] == name}
        )

    settings = {"initial_load_in_hf": True, "initial_load_path": str(job.root / "step-2")}
    fresh = replace(job, folder=tmp_path / "fresh", settings=settings)
    expected = ranks.run(2, loaded_weights, replace(fresh, manager="dcp"))[0]
    assert_same(ranks.run(2, loaded_weights, fresh)[0], expected)
    # This goes to the model's own reader. Llama has none for quantized files, which 0.3 only warns of.
    quantized = replace(fresh, settings=settings | {"initial_load_in_hf_quantized": True})
    if titan.IS_0_3:
        assert_same(ranks.run(2, loaded_weights, quantized)[0], expected)
    else:
        assert "does not support loading quantized" in ranks.run(2, refusal, quantized)[0][1]


@only_0_4
def test_exempt_steps_and_the_moving_average(ranks, job, tmp_path):
    def run(rank, job):
        as_torchrun()
        config = job.config()
        from torchtitan.components.optim import EMA
        from torchtitan.config import Function

        config.optim.ema = EMA.Config(decays=[0.5])
        config.checkpointer.purge_exempt = Function.Config(fn=lambda step: step == 1)
        average = titan.manager_of(titan.train(config)[0]).states["ema"].state_dict()
        return {key: item.full_tensor() for key, item in average.items() if hasattr(item, "full_tensor")}

    job = replace(job, settings={"interval": 1, "keep_latest_k": 2})
    unbroken = ranks.run(2, run, job)[0]
    assert folders(job.root) == [1, 5, 6] and unbroken
    assert_same(ranks.run(2, run, replace(job, settings={"load_step": 5}))[0], unbroken)


def test_in_a_bucket(ranks, job, stock, s3):
    job = replace(job, settings={"folder": (root := s3.uri("run"))}, keywords={"options": s3.options})
    ranks.run(2, train, job)
    sk.delete(f"{root}/step-6", options=s3.options)
    assert ranks.run(2, train, job)[0] == since(4, stock[1])


def test_options_stay_out_of_the_logged_config(ranks, job):
    job = replace(job, keywords={"options": {"storage_options": {"secret": "hunter2"}}})
    assert "hunter2" not in ranks.run(1, lambda _: f"{job.config()} {job.config().to_dict()}")[0]


def test_a_misspelt_exclusion_is_named(ranks, job, stock):
    settings = {"exclude_from_loading": ["data_loader"], "load_only": True}
    kind, message = ranks.run(2, refusal, replace(job, folder=stock[0].parent, settings=settings))[0]
    assert kind is sk.CheckpointError and "'data_loader'" in message and "dataloader" in message
