"""The examples in the manual's pages for torchtitan and Ray Train."""

import shlex
import subprocess
import sys

import pytest

import shardkeep as sk
from support import titan
from support.launch import as_torchrun
from support.manual import blocks_of
from support.steps import folders


@pytest.mark.skipif(not titan.IS_0_3, reason="the example is for torchtitan 0.3")
def test_torchtitan(ranks, tmp_path):
    module, command = blocks_of("docs/torchtitan.md")
    (tmp_path / module.file).write_text(module.text)
    assets = titan.write_assets(tmp_path / "assets")
    flags = shlex.split(command.text.partition("torchtitan.train")[2])
    flags += shlex.split(
        f"--dump_folder {tmp_path} --hf_assets_path {assets} --dataloader.dataset_path {assets}/data "
        "--training.seq_len 32 --training.local_batch_size 2 --training.steps 5 "
        "--training.disable_cuda_graphs --parallelism.spmd_backend partial_dtensor "
        "--checkpoint.keep_latest_k 2 activation-checkpoint:none"
    )

    def train(rank):
        as_torchrun()
        titan.run_on_cpu()
        from torchtitan.config import ConfigManager

        sys.path.append(str(tmp_path))
        titan.train(ConfigManager().parse_args(flags))

    ranks.run(2, train)
    assert folders(tmp_path / "checkpoint") == [4, 5]
    assert sk.inspect(tmp_path / "checkpoint/step-4").format == "native"


def test_ray(tmp_path):
    [example] = blocks_of("docs/ray.md")
    # A cluster on a machine with two cores would have none left for Ray's controller.
    start = "import ray; ray.init(num_cpus=3, include_dashboard=False)\n"
    subprocess.run([sys.executable, "-c", start + example.text], cwd=tmp_path, check=True)
    assert sk.read(tmp_path / "ray-run").keys() == {"model", "optim"}
