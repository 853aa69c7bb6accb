"""The entry points that start the programs inside the wheel."""

import argparse
import json
import os
import re
import signal
import sys
import warnings
from pathlib import Path
from typing import NoReturn

from tiepoint import _import
from tiepoint._errors import Error, UsageError


def _become(name: str) -> NoReturn:
    # Python ignores these two, and a program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "_bin" / name, [name, *sys.argv[1:]])


def _size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+) *(?:([kmgt])(i?))?b?", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 5GB")
    power = " kmgt".index(match[2] or " ")
    return int(int(match[1]) * (1024 if match[3] else 1000) ** power)


def _import_from_torch() -> None:
    """Does an import that needs Python and exits, or returns if the command is another."""
    parser = argparse.ArgumentParser("tiepoint", add_help=False, exit_on_error=False)
    parser.add_argument("words", nargs="*")
    for flag in ("--json", "--overwrite", "--drop-objects"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--model-key")
    parser.add_argument("--step", type=int)
    parser.add_argument("--max-file-size", type=_size)
    parser.add_argument("--timeout", type=float, default=60)
    try:
        parsed, unknown = parser.parse_known_intermixed_args()
    except argparse.ArgumentError:
        return
    options = vars(parsed)
    words, as_json = options.pop("words"), options.pop("json")
    if unknown or len(words) != 3 or words[0] != "import":
        return
    try:
        if not _import.is_torch_format(Path(words[1])):
            return
        with warnings.catch_warnings(record=True) as remarks:
            name = _import.import_torch(*words[1:], **options).name
    except (Error, KeyboardInterrupt) as error:
        message = str(error) or "interrupted"
        if as_json:
            print(json.dumps({"error": message, "code": type(error).__name__}, indent=2))
        print(f"tiepoint: {message}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    for remark in remarks:
        print(f"tiepoint: {remark.message}", file=sys.stderr)
    print(json.dumps({"imported": name}, indent=2) if as_json else f"imported {name}")
    sys.exit(0)


def tiepoint() -> NoReturn:
    if "import" in sys.argv:
        _import_from_torch()
    _become("tiepoint")


def tiepointd() -> NoReturn:
    _become("tiepointd")
