"""Runs `main()` of every bench_*.py, or of those named: `cd tests && python -m benchmarks local scale`."""

import importlib
import sys
from pathlib import Path

if __name__ == "__main__":
    known = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"No benchmark is called {', '.join(unknown)}. Choose from: {', '.join(known)}.")
    for name in sys.argv[1:] or known:
        importlib.import_module(f"benchmarks.bench_{name}").main()
