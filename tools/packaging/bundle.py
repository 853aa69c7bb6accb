"""Copies binaries together with the build environment's libraries that they need."""

import hashlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import elf

# glibc unwinds with the system's libgcc_s when a thread exits, and two unwinders do not mix.
_FROM_THE_SYSTEM = {"libgcc_s.so.1"}


class Bundle:
    """A folder of libraries, which binaries find relative to themselves.

    Private libraries get names and symbols that cannot clash with other copies in one process.
    """

    def __init__(self, environment: Path, folder: Path, *, private: bool) -> None:
        self._environment = environment
        self._folder = folder
        self._private = private
        self._sources: set[Path] = set()

    def add(self, source: Path, destination: Path, soname: str | None = None) -> None:
        """Does nothing if `destination` is there and was made from this `source`."""
        modified = source.stat().st_mtime_ns
        if destination.exists() and destination.stat().st_mtime_ns == modified:
            return
        changes = [] if soname is None else ["--set-soname", soname]
        for name in elf.needed(source):
            library = self._environment / "lib" / name
            if library.exists() and name not in _FROM_THE_SYSTEM:
                self.add_library(name)
                changes += ["--replace-needed", name, self._name_of(name)] * self._private
        # A running program keeps the file that it has open.
        partial = destination.with_name(destination.name + ".partial")
        destination.parent.mkdir(parents=True, exist_ok=True)
        (strip,) = (self._environment / "bin").glob("*-linux-gnu-strip")
        subprocess.run([strip, "--strip-debug", "-o", partial, source], check=True)
        partial.chmod(0o755)
        if self._private:
            elf.weaken_unique_symbols(partial)
        if changes:
            elf.patchelf(partial, *changes)
        search_path = "$ORIGIN/" + os.path.relpath(self._folder, destination.parent)
        elf.patchelf(partial, "--force-rpath", "--set-rpath", search_path)
        os.utime(partial, ns=(modified, modified))
        partial.replace(destination)

    def add_library(self, soname: str) -> None:
        library, name = self._environment / "lib" / soname, self._name_of(soname)
        self._sources.add(library.resolve())
        self.add(library, self._folder / name, name if self._private else None)

    def _name_of(self, soname: str) -> str:
        if not self._private:
            return soname
        stem, _, version = soname.partition(".so")
        digest = hashlib.sha256(self._environment.name.encode()).hexdigest()[:8]
        return f"{stem}-tiepoint{digest}.so{version}"

    def write_licenses(self, folder: Path, compiled_in: list[str]) -> None:
        """For the packages whose libraries were added, and those named in `compiled_in`."""
        folder.mkdir(parents=True, exist_ok=True)
        root = self._environment.resolve()
        libraries = {str(source.relative_to(root)) for source in self._sources}
        lines = ["This distribution includes these packages, as conda-forge builds them.", ""]
        for record in sorted((self._environment / "conda-meta").glob("*.json")):
            package = json.loads(record.read_text())
            if package["name"] in compiled_in or libraries.intersection(package["files"]):
                lines.append(f"{package['name']} {package['version']}: {package['license']}")
                # Not every package has its texts, and the installer's cache may have been cleaned.
                texts = Path(package["extracted_package_dir"], "info", "licenses")
                if texts.is_dir():
                    shutil.copytree(texts, folder / package["name"])
        (folder / "THIRD_PARTY").write_text("\n".join(lines) + "\n")
