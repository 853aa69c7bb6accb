"""Runs the examples of the manual as they are written."""

import contextlib
import re
import shlex
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
REFERENCE = DOCS / "reference"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])
_TASKS = ("first-save", "loop", "cluster", "trouble", "frameworks", "moving", "after-training")
TASK_PAGES = [DOCS / f"{name}.md" for name in _TASKS]
# Its examples need other libraries, so their suites run them, by section.
FRAMEWORKS = REFERENCE / "frameworks.md"


def text_of(page, section=None):
    text = page.read_text()
    return text if section is None else text.split(f"\n## {section}\n")[1].split("\n## ")[0]


def blocks(page, section=None):
    return re.findall(r"^```python\n(.*?)^```", text_of(page, section), re.DOTALL | re.MULTILINE)


def commands(page, start, section=None):
    """The words of each command on the page that begins so."""
    lines = re.findall(rf"^    ({re.escape(start)} .*)", text_of(page, section), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def run_here(page, section, names):
    """Runs the examples in the current folder, and leaves their variables in `names`."""
    for index, block in enumerate(blocks(page, section)):
        exec(compile(block, f"{page.name}, example {index + 1}", "exec"), names)


def run_examples(page, section=None, **readers_own):
    """Runs them in an empty folder, and returns how many checkpoints they saved."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        run_here(page, section, readers_own)
        return len(list(Path().rglob("tiepoint.json")))
