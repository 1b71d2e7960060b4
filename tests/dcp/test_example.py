"""The example of docs/moving-from-dcp.md, run as a user would."""

import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "docs/examples/from_dcp.py"


def test_every_route_continues_the_same_run(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    output = subprocess.check_output([*torchrun, "--nproc-per-node=2", EXAMPLE, tmp_path], text=True)
    losses = dict(line.split(": loss ") for line in output.splitlines() if ": loss " in line)
    assert len(losses) == 4
    assert set(losses.values()) == {losses["never stopped"]}
    assert (tmp_path / "new/shardkeep.json").exists()
