"""An adapter imports its framework only when it is called."""

import subprocess
import sys

from release.surface import FRAMEWORKS


def test_the_adapters_import_without_their_frameworks():
    # A None in sys.modules makes the import of that name fail.
    lines = [f"import sys; sys.modules.update(dict.fromkeys({FRAMEWORKS}))"]
    lines += [f"import shardkeep.integrations.{name}" for name in FRAMEWORKS]
    result = subprocess.run([sys.executable, "-c", "\n".join(lines)], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
