"""The little that packaging needs to know about 64-bit little-endian ELF files."""

import re
import struct
import subprocess
from pathlib import Path

_SECTION_HEADER = struct.Struct("<IIQQQQIIQQ")
_DYNAMIC_SYMBOLS = 11  # SHT_DYNSYM
_WEAK, _UNIQUE = 2, 10  # STB_WEAK, STB_GNU_UNIQUE
_INFO_OFFSET = 4  # of st_info in a symbol


def patchelf(path: Path, *arguments: str) -> str:
    command = ["patchelf", *arguments, str(path)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def needed(path: Path) -> list[str]:
    return patchelf(path, "--print-needed").split()


def weaken_unique_symbols(path: Path) -> None:
    """The loader gives a unique symbol one address in the whole process, however its library was
    loaded. Our libstdc++ and protobuf would then share state with PyTorch's, and crash."""
    data = bytearray(path.read_bytes())
    (table,) = struct.unpack_from("<Q", data, 0x28)
    header_size, count = struct.unpack_from("<HH", data, 0x3A)
    for header in range(table, table + count * header_size, header_size):
        _, kind, _, _, start, size, _, _, _, symbol_size = _SECTION_HEADER.unpack_from(data, header)
        if kind == _DYNAMIC_SYMBOLS:
            for info in range(start + _INFO_OFFSET, start + size, symbol_size):
                if data[info] >> 4 == _UNIQUE:
                    data[info] = _WEAK << 4 | data[info] & 0xF
    path.write_bytes(data)


def oldest_glibc_minor(paths: list[Path]) -> int:
    """N in the oldest glibc 2.N that has every symbol version which the files name."""
    pattern = re.compile(rb"\0GLIBC_2\.(\d+)(?:\.\d+)?(?=\0)")
    return max(int(minor) for path in paths for minor in pattern.findall(path.read_bytes()))
