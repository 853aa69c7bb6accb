"""Turns Bazel's outputs into the wheel, the tarball, or a checkout that Python can import.

./dev runs it on the build environment's Python, after building.
"""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import elf
import wheel_file
from bundle import Bundle

ROOT = Path(__file__).resolve().parents[2]
BUILT = ROOT / "bazel-bin"
SOURCES = ROOT / "python" / "tiepoint"
ENVIRONMENT = Path(sys.prefix)
MACHINE = platform.machine()
(VERSION,) = re.findall(r'__version__ = "(.+)"', (SOURCES / "__init__.py").read_text())

PROGRAMS = [BUILT / "server" / "tiepointd", BUILT / "cli" / "tiepoint"]
COMPILED_IN_PACKAGES = ["cli11", "cpp-httplib", "nlohmann_json", "plotly"]
# Python picks the module whose ending it knows.
EXTENSION_ENDINGS = {
    "abi3": "abi3",
    "310": f"cpython-310-{MACHINE}-linux-gnu",
    "311": f"cpython-311-{MACHINE}-linux-gnu",
}

PKG_CONFIG = """\
prefix=${{pcfiledir}}/../..
libdir=${{prefix}}/lib

Name: tiepoint
Description: Sharded checkpoints for model training. Compile with -std=c++20.
Version: {version}
Cflags: -isystem ${{prefix}}/include
Libs: -L${{libdir}} -Wl,-rpath,${{libdir}} -pthread -ltiepoint -Wl,--push-state,--as-needed \
{libraries} -Wl,--pop-state
"""


def add_binaries(package: Path, abis: list[str]) -> Bundle:
    bundle = Bundle(ENVIRONMENT, package / "_libs", private=True)
    for abi in abis:
        module = package / f"_native.{EXTENSION_ENDINGS[abi]}.so"
        bundle.add(BUILT / "python" / f"native_{abi}.so", module)
    for program in PROGRAMS:
        bundle.add(program, package / "_bin" / program.name)
    return bundle


def write_wheel(contents: Path, folder: Path, abis: list[str]) -> Path:
    package = contents / "tiepoint"
    built = shutil.ignore_patterns("_bin", "_libs", "*.so", "*.partial", "__pycache__")
    shutil.copytree(SOURCES, package, ignore=built)
    bundle = add_binaries(package, abis)
    licenses = contents / f"tiepoint-{VERSION}.dist-info" / "licenses"
    bundle.write_licenses(licenses, [*COMPILED_IN_PACKAGES, "nanobind"])
    shutil.copy(ROOT / "LICENSE", licenses)
    glibc = max(map(elf.oldest_glibc_minor, [*package.glob("*.so"), *package.glob("_[bl]i*/*")]))
    oldest_python = "cp310" if "310" in abis else "cp312"
    tag = f"{oldest_python}-abi3-manylinux_2_{glibc}_{MACHINE}"
    return wheel_file.write(ROOT, contents, VERSION, tag, folder)


def with_includes(source: str, found: set[str]) -> set[str]:
    """`source` and the headers of ours that it includes."""
    found.add(source)
    for name in re.findall(r'#include "tiepoint/(.+)"', (ROOT / source).read_text()):
        if name not in found:
            with_includes(name, found)
    return found


def add_abseil(bundle: Bundle, prefix: Path) -> list[str]:
    """The public headers use Abseil, so callers need the release that we were built with."""
    shutil.copytree(ENVIRONMENT / "include" / "absl", prefix / "include" / "absl")
    flags = subprocess.run(
        ["pkg-config", "--libs-only-l", "absl_statusor", "absl_time", "absl_check", "absl_log"],
        check=True,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PKG_CONFIG_PATH": f"{ENVIRONMENT}/lib/pkgconfig"},
    ).stdout.split()
    libraries = [flag for flag in dict.fromkeys(flags) if flag.startswith("-labsl")]
    # The system's libstdc++ may be too old to link with ours.
    for flag in [*libraries, "-lstdc++"]:
        link_name = f"lib{flag.removeprefix('-l')}.so"
        soname = elf.patchelf(ENVIRONMENT / "lib" / link_name, "--print-soname").strip()
        bundle.add_library(soname)
        (prefix / "lib" / link_name).symlink_to(soname)
    return libraries


def without_owner(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


def write_tarball(contents: Path, folder: Path) -> Path:
    prefix = contents / f"tiepoint-{VERSION}-linux-{MACHINE}"
    bundle = Bundle(ENVIRONMENT, prefix / "lib", private=False)
    for program in PROGRAMS:
        bundle.add(program, prefix / "bin" / program.name)
    library = BUILT / "tools" / "packaging" / "libtiepoint.so"
    soname = elf.patchelf(library, "--print-soname").strip()
    bundle.add(library, prefix / "lib" / soname)
    (prefix / "lib" / library.name).symlink_to(soname)
    # MPI libraries differ in their ABI, so callers compile that file with their own.
    for header in with_includes("client/mpi/mpi.cc", with_includes("copy/copying.h", set())):
        destination = prefix / "include" / "tiepoint" / header
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / header, destination)
    libraries = " ".join(add_abseil(bundle, prefix))
    (prefix / "lib" / "pkgconfig").mkdir()
    (prefix / "lib" / "pkgconfig" / "tiepoint.pc").write_text(
        PKG_CONFIG.format(version=VERSION, libraries=libraries)
    )
    bundle.write_licenses(prefix / "share" / "licenses", COMPILED_IN_PACKAGES)
    shutil.copy(ROOT / "LICENSE", prefix)
    tarball = folder / f"{prefix.name}.tar.gz"
    with tarfile.open(tarball, "w:gz", compresslevel=6) as archive:
        archive.add(prefix, prefix.name, filter=without_owner)
    return tarball


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["develop", "wheel", "abi3-wheel", "tarball"])
    parser.add_argument("folder", type=Path, nargs="?", default=ROOT / "dist")
    arguments = parser.parse_args()
    if arguments.what == "develop":
        add_binaries(SOURCES, ["abi3"])
        return
    arguments.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as contents:
        if arguments.what == "tarball":
            print(write_tarball(Path(contents), arguments.folder))
        else:
            abis = list(EXTENSION_ENDINGS) if arguments.what == "wheel" else ["abi3"]
            print(write_wheel(Path(contents), arguments.folder, abis))


if __name__ == "__main__":
    main()
