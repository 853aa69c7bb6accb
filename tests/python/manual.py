"""Runs the examples of the manual as they are written."""

import contextlib
import re
import shlex
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Its examples need other libraries, so their suites run them, by section.
FRAMEWORKS = ROOT / "docs" / "frameworks.md"


def blocks(page, section=None):
    text = page.read_text()
    if section is not None:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(page, start):
    """The words of each command on the page that begins so."""
    lines = re.findall(rf"^    ({re.escape(start)} .*)", page.read_text(), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def run_examples(page, section=None, **readers_own):
    """Runs them in an empty folder, and returns how many checkpoints they saved."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for index, block in enumerate(blocks(page, section)):
            exec(compile(block, f"{page.name}, example {index + 1}", "exec"), readers_own)
        return len(list(Path().rglob("tiepoint.json")))
