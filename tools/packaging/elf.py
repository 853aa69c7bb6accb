"""What packaging does to ELF files."""

import subprocess
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.enums import ENUM_ST_INFO_BIND

# STB_GNU_UNIQUE.
_UNIQUE = ENUM_ST_INFO_BIND["STB_LOOS"]
_WEAK = ENUM_ST_INFO_BIND["STB_WEAK"]
_INFO_OFFSET = 4  # of st_info in a 64-bit symbol


def patchelf(path: Path, *arguments: str) -> str:
    command = ["patchelf", *arguments, str(path)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def needed(path: Path) -> list[str]:
    return patchelf(path, "--print-needed").split()


def weaken_unique_symbols(path: Path) -> None:
    """The loader gives a unique symbol one address in the whole process, however its library was
    loaded. Our libstdc++ and protobuf would then share state with PyTorch's, and crash."""
    with path.open("rb") as file:
        table = ELFFile(file).get_section_by_name(".dynsym").header
    data = bytearray(path.read_bytes())
    start = table.sh_offset
    for info in range(start + _INFO_OFFSET, start + table.sh_size, table.sh_entsize):
        if data[info] >> 4 == _UNIQUE:
            data[info] = _WEAK << 4 | data[info] & 0xF
    path.write_bytes(data)


def oldest_glibc_minor(path: Path) -> int:
    """N in the oldest glibc 2.N that has every symbol version which the file needs."""
    with path.open("rb") as file:
        section = ELFFile(file).get_section_by_name(".gnu.version_r")
        needs = section.iter_versions() if section else ()
        names = [version.name for _, versions in needs for version in versions]
    return max((int(n.split(".")[1]) for n in names if n.startswith("GLIBC_2.")), default=0)
