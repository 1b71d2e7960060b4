import sys
import textwrap

import pytest

from shardkeep.registry import plugins


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out a distribution as pip would, and has the plugins found anew."""
    folder = tmp_path / "site-packages"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(plugins, "_registry", None)
    modules = []

    def install(distribution, source, entry_points=("main",)):
        module = distribution.replace("-", "_")
        info = folder / f"{module}-1.2.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {distribution}\nVersion: 1.2\n")
        (info / "entry_points.txt").write_text(
            "[shardkeep]\n" + "".join(f"{n} = {module}\n" for n in entry_points)
        )
        header = "from shardkeep.backend import *\nfrom shardkeep_backends.stores.memory import MemoryStore\n"
        (folder / f"{module}.py").write_text(header + textwrap.dedent(source))
        modules.append(module)
        monkeypatch.syspath_prepend(folder)  # For the caches that it clears.
        plugins._registry = None

    yield install
    for module in modules:
        sys.modules.pop(module, None)
