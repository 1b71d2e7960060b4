"""The pages of the manual, and their fenced blocks."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "docs/*.md", "plugins/*/README.md")
    for path in sorted(ROOT.glob(pattern))
]
FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    line: int

    @property
    def file(self):
        """The file that a first line such as `# name.py` says this is."""
        found = re.match(r"# (\S+\.(?:py|toml))\n", self.text)
        return found and found[1]


def blocks_of(page):
    text = (ROOT / page).read_text()
    assert "```" not in FENCED.sub("", text), f"{page} has a fence that is not understood"
    return [
        Block(found[2], re.sub(rf"(?m)^{found[1]}", "", found[3]), text.count("\n", 0, found.start(3)))
        for found in FENCED.finditer(text)
    ]
