"""Writes a wheel from a folder that is laid out as site-packages will be."""

import base64
import hashlib
import stat
import tomllib
import zipfile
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
    scripts = tomllib.loads((root / "pyproject.toml").read_text())["project"]["scripts"]
    info = contents / f"tiepoint-{version}.dist-info"
    (info / "METADATA").write_text(metadata(root, version))
    (info / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nGenerator: tiepoint\nRoot-Is-Purelib: false\nTag: {tag}\n"
    )
    (info / "entry_points.txt").write_text(
        "[console_scripts]\n" + "".join(f"{name} = {call}\n" for name, call in scripts.items())
    )
    wheel, record = folder / f"tiepoint-{version}-{tag}.whl", ""
    with zipfile.ZipFile(wheel, "w") as archive:
        for path in sorted(filter(Path.is_file, contents.rglob("*"))):
            name, data = path.relative_to(contents).as_posix(), path.read_bytes()
            _add(archive, name, data, executable=bool(path.stat().st_mode & stat.S_IXUSR))
            digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
            record += f"{name},sha256={digest.decode()},{len(data)}\n"
        name = f"{info.name}/RECORD"
        _add(archive, name, f"{record}{name},,\n".encode(), executable=False)
    return wheel


def _add(archive: zipfile.ZipFile, name: str, data: bytes, *, executable: bool) -> None:
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (stat.S_IFREG | (0o755 if executable else 0o644)) << 16
    archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
