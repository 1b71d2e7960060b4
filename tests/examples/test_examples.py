"""The examples, run as a user would: under torchrun, in new processes."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize(("script", "resumed_steps"), [("demo.py", 6), ("smollm2.py", 2)])
def test_the_resumed_run_follows_the_unbroken_one(script, resumed_steps):
    output = subprocess.check_output([sys.executable, ROOT / "docs/examples" / script], text=True)
    pairs = [
        (float(a), float(b)) for a, b in re.findall(r"^ +\d+ +([\d.]+) +([\d.]+)$", output, re.MULTILINE)
    ]
    assert len(pairs) == resumed_steps
    assert all(resumed == pytest.approx(unbroken, rel=1e-4) for unbroken, resumed in pairs)
    assert pairs[-1][1] < pairs[0][1]
