"""The suites cannot pass by skipping."""

import sys
from pathlib import Path

import pytest

from ranks import command

SETTINGS = Path(__file__).parents[3] / "pyproject.toml"


@pytest.mark.parametrize(
    ("source", "passes"),
    [
        ("def test(): pytest.skip('the set-up broke')", False),
        ("def test(): pytest.xfail('the set-up broke')", False),
        ("pytest.importorskip('a_library_that_is_absent')", False),
        ("def test(): pytest.skip(skips.NOT_SMALL)", True),
    ],
)
def test_only_a_named_skip_passes(tmp_path, source, passes):
    (file := tmp_path / "test_it.py").write_text(f"import pytest, skips\n{source}\n")
    words = [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest", "-c", SETTINGS, file]
    result = command(*words, check=False)
    assert (result.returncode == 0) == passes, result.stdout
    assert ("does not expect this skip" in result.stdout) != passes
