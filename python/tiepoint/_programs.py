"""The entry points that start the programs inside the wheel."""

import argparse
import contextlib
import json
import os
import re
import select
import signal
import sys
from pathlib import Path
from typing import NoReturn

from tiepoint import _import
from tiepoint._errors import Error, UnavailableError, UsageError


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


def _check_output_is_open() -> None:
    outputs = select.poll()
    for descriptor in (1, 2):
        outputs.register(descriptor, select.POLLERR)
    if any(events & select.POLLERR for _, events in outputs.poll(0)):
        raise UnavailableError("cannot write the output: its pipe is closed")


def _finish(code: int, output: str, remarks: list[str]) -> NoReturn:
    try:
        for remark in remarks:
            print(f"tiepoint: {remark}", file=sys.stderr, flush=True)
        print(output, end="\n" if output else "", flush=True)
    except OSError:
        if code == 0:
            with contextlib.suppress(OSError):
                os.write(2, b"tiepoint: cannot write the output, though the result is whole\n")
        # An ordinary exit would flush the output again, and complain of it.
        os._exit(code or 1)
    sys.exit(code)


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
    if unknown or len(parsed.words) != 3 or parsed.words[0] != "import":
        return
    source, checkpoint = Path(parsed.words[1]), parsed.words[2]
    saving = {name: getattr(parsed, name) for name in ("step", "overwrite", "max_file_size")}
    try:
        if not _import.is_torch_format(source):
            return
        _check_output_is_open()
        info, remarks = _import.run(
            source, checkpoint, parsed.model_key, parsed.drop_objects, saving,
            {"timeout": parsed.timeout}, _check_output_is_open,
        )  # fmt: skip
    except (Error, KeyboardInterrupt) as error:
        message = str(error) or "interrupted"
        report = json.dumps({"error": message, "code": type(error).__name__}, indent=2)
        _finish(2 if isinstance(error, UsageError) else 1, report if parsed.json else "", [message])
    report = json.dumps({"imported": info.name}, indent=2)
    _finish(0, report if parsed.json else f"imported {info.name}", remarks)


def tiepoint() -> NoReturn:
    if "import" in sys.argv:
        _import_from_torch()
    _become("tiepoint")


def tiepointd() -> NoReturn:
    _become("tiepointd")
