"""A real torchrun job that is killed again and again."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.models import assert_same
from support.servers import free_port
from support.steps import folders

KILLS = 8
# Workers that are forked from an agent with these modules start at once.
TORCHRUN = "import torch._dynamo, support.models; from torch.distributed.run import main; main()"


@pytest.mark.slow
def test_a_job_that_is_killed_at_random_ends_bit_for_bit_like_an_unbroken_one(tmp_path):
    command = [sys.executable, "-c", TORCHRUN, "--nproc-per-node=2", f"--max-restarts={KILLS}"]
    command += [
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
        "--start-method=fork",
        "--run-path",
    ]
    command += [str(Path(__file__).with_name("crashing_job.py")), str(tmp_path), str(KILLS)]
    settings = {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    job = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, timeout=200)
    assert job.returncode == 0, job.stderr[-5000:]

    for rank in range(2):
        result = torch.load(tmp_path / f"result-{rank}.pt")
        assert result["launch"] == KILLS and len(result["resumed"]["losses"]) == 40
        assert_same(result["resumed"], result["unbroken"])
    # No launch went back behind a commit, or started from zero after one.
    journal = [line.split() for line in (tmp_path / "journal").read_text().splitlines()]
    steps = [int(step) for _, step in journal]
    assert steps == sorted(steps) and sum(kind == "restored" for kind, _ in journal) >= KILLS // 2
    assert folders(tmp_path / "run") == [40] and len(list((tmp_path / "run" / "step-40").iterdir())) == 2
