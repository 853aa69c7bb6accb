"""Writes a wheel from a folder that is laid out as site-packages will be."""

import subprocess
import sys
import tomllib
from pathlib import Path


def metadata(root: Path, version: str) -> str:
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    fields = [
        ("Metadata-Version", "2.4"),
        ("Name", project["name"]),
        ("Version", version),
        ("Summary", project["description"]),
        ("License-Expression", project["license"]),
        ("Requires-Python", project["requires-python"]),
        *(("Requires-Dist", requirement) for requirement in project["dependencies"]),
        *(("Classifier", classifier) for classifier in project["classifiers"]),
        ("Description-Content-Type", "text/markdown"),
    ]
    header = "".join(f"{name}: {value}\n" for name, value in fields)
    return f"{header}\n{(root / project['readme']).read_text()}"


def write(root: Path, contents: Path, version: str, tag: str, folder: Path) -> Path:
    project = tomllib.loads((root / "pyproject.toml").read_text())["project"]
    groups = {"console_scripts": project["scripts"], **project["entry-points"]}
    info = contents / f"tiepoint-{version}.dist-info"
    (info / "METADATA").write_text(metadata(root, version))
    (info / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: tiepoint\nRoot-Is-Purelib: false\nTag: {tag}\n"
    )
    (info / "entry_points.txt").write_text(
        "\n".join(
            f"[{group}]\n" + "".join(f"{name} = {call}\n" for name, call in calls.items())
            for group, calls in groups.items()
        )
    )
    pack = [sys.executable, "-m", "wheel", "pack", "--dest-dir", str(folder), str(contents)]
    subprocess.run(pack, check=True, stdout=subprocess.DEVNULL)
    return folder / f"tiepoint-{version}-{tag}.whl"
