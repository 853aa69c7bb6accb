"""The entry points that start the programs inside the wheel."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from tiepoint._core import dtypes as _dtypes
from tiepoint._core.checkpoint_path import CheckpointPath
from tiepoint._errors import Error, UnavailableError, UsageError
from tiepoint._importers import orbax_format, torch_formats
from tiepoint._launch.job import PROGRAMS
from tiepoint._load import casting, export_names
from tiepoint._load.source import Source
from tiepoint._reader import Reader


def _become(name: str) -> NoReturn:
    # Python ignores these two, and a program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(PROGRAMS / name, [name, *sys.argv[1:]])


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


def _parse_conversion() -> dict[str, str]:
    """The command line as the native program reads it. Empty unless it imports or exports."""
    answer = subprocess.run(
        [PROGRAMS / "tiepoint", *sys.argv[1:]],
        env=os.environ | {"TIEPOINT_PRINT_CONVERSION": "1"},
        capture_output=True,
    )
    fields = os.fsdecode(answer.stdout).split("\0")[:-1]
    return {name: value for name, _, value in (field.partition("=") for field in fields)}


def _advise_export(parsed: dict[str, str]) -> None:
    """Tells the native export what only a model's library knows: how to publish it, and what must
    stay in float32."""
    try:
        place = CheckpointPath.to_load(parsed["source"])
        run = Reader(place.run, timeout=float(parsed["timeout"]))
        source = Source(run.checkpoint(place.name), run.checkpoint)
        table, remarks = export_names.assemblies_for(source)
        dtype = _dtypes.FROM_STORED_NAME.get(parsed.get("dtype", ""))
        asked = casting.ask_classes(source, ["", *source.info.parts], dtype) if dtype else {}
        source.close()
    except Error:
        return  # The native program meets the same error, and reports it.
    for remark in remarks:
        print(f"tiepoint: {remark}", file=sys.stderr)
    if table:
        _hand_to_export("--assemblies", table)
    if asked:
        _hand_to_export("--float32-names", json.dumps(asked).encode())


def _hand_to_export(option: str, contents: bytes) -> None:
    with tempfile.TemporaryFile() as file:
        file.write(contents)
        descriptor = os.dup(file.fileno())
    os.set_inheritable(descriptor, True)
    sys.argv.insert(sys.argv.index("export") + 1, f"{option}=/proc/self/fd/{descriptor}")


def _import_in_python(parsed: dict[str, str]) -> None:
    """Does an import that needs Python and exits, or returns if the source is of another kind."""
    source, as_json = Path(parsed["source"]), parsed["json"] == "1"
    saving = {
        "step": int(parsed["step"]) if "step" in parsed else None,
        "overwrite": parsed["overwrite"] == "1",
        "max_file_size": int(parsed["max_file_size"]),
    }
    places = source, parsed["destination"], parsed.get("model_key")
    options = {"timeout": float(parsed["timeout"])}
    try:
        if torch_formats.is_torch_format(source):
            _check_output_is_open()
            info, remarks = torch_formats.run(
                *places, parsed["drop_objects"] == "1", saving, options, _check_output_is_open
            )
        elif orbax_format.is_orbax_format(source):
            _check_output_is_open()
            info, remarks = orbax_format.run(*places, saving, options), []
        else:
            return
    except (Error, KeyboardInterrupt) as error:
        message = str(error) or "interrupted"
        report = json.dumps({"error": message, "code": type(error).__name__}, indent=2)
        _finish(2 if isinstance(error, UsageError) else 1, report if as_json else "", [message])
    report = json.dumps({"imported": info.name}, indent=2)
    _finish(0, report if as_json else f"imported {info.name}", remarks)


def tiepoint() -> NoReturn:
    # After `run`, those words are its command's.
    may_convert = {"import", "export"} & set(sys.argv) and sys.argv[1] != "run"
    parsed = _parse_conversion() if may_convert else {}
    if parsed.get("command") == "import" and "format" not in parsed:
        _import_in_python(parsed)
    elif parsed.get("command") == "export":
        _advise_export(parsed)
    _become("tiepoint")


def tiepointd() -> NoReturn:
    _become("tiepointd")
