"""The pages of the manual, and their fenced blocks.

A block is run by the tests unless a comment on the line before its fence says otherwise:

    <!-- not run: why -->      it is only parsed
    <!-- needs Ray: why -->    its page runs on a real cluster, and not on the in-process fleet
"""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
MANUAL = sorted((ROOT / "docs").rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *MANUAL]
_BLOCK = re.compile(
    r"^(?:<!-- (not run|needs Ray): [^\n]+ -->\n)?```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL
)


class Block(NamedTuple):
    language: str
    text: str
    runs: bool
    needs_ray: bool

    @property
    def file_name(self):
        """The name to save the block under, if it begins with one such as `# train.py`."""
        match = re.match(r"# (\S+\.(?:py|yaml))\n", self.text)
        return match[1] if match else None


def blocks(page):
    return [
        Block(language, text, runs=mark != "not run", needs_ray=mark == "needs Ray")
        for mark, language, text in _BLOCK.findall(page.read_text())
    ]


def needs_ray(page):
    return any(block.needs_ray for block in blocks(page))


def page_id(page):
    return str(page.relative_to(ROOT))


def prose(page):
    return _BLOCK.sub("", page.read_text())
