"""What pip calls to install from a clone or a git URL. It needs micromamba, mamba or conda."""

import io
import os
import re
import subprocess
import tarfile
from pathlib import Path


def _dev(*arguments: str) -> str:
    # pip's isolation would hide their own packages from the toolchain's Pythons.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTHON")}
    command = ["bash", "dev", *arguments]
    return subprocess.run(
        command, check=True, env=environment, stdout=subprocess.PIPE, text=True
    ).stdout


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    was_built_before = Path("bazel-bin").exists()
    try:
        written = _dev("package", "wheel", os.path.abspath(wheel_directory))
    finally:
        # Bazel's server and outputs would outlive pip's temporary clone.
        if not was_built_before and Path("bazel-bin").is_symlink():
            _dev("bazel", "clean", "--expunge")
    return Path(written.splitlines()[-1]).name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    (version,) = re.findall(
        r'__version__ = "(.+)"', Path("python/tiepoint/__init__.py").read_text()
    )
    stem = f"tiepoint-{version}"
    tracked = subprocess.run(["git", "ls-files", "-z"], check=True, stdout=subprocess.PIPE).stdout
    summary = f"Metadata-Version: 2.2\nName: tiepoint\nVersion: {version}\nDynamic: Requires-Dist\n"
    with tarfile.open(Path(sdist_directory, f"{stem}.tar.gz"), "w:gz") as archive:
        for path in map(os.fsdecode, filter(None, tracked.split(b"\0"))):
            archive.add(path, f"{stem}/{path}")
        entry = tarfile.TarInfo(f"{stem}/PKG-INFO")
        entry.size = len(summary)
        archive.addfile(entry, io.BytesIO(summary.encode()))
    return f"{stem}.tar.gz"
