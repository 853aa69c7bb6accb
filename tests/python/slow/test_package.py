"""The wheel and the tarball, used outside the checkout with the system's Python and compiler."""

import json
import os
import platform
import re
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

import tiepoint
from ranks import command

ROOT = Path(__file__).parents[3]
JOB = ROOT / "tests" / "python" / "jobs" / "installed_job.py"
(WHEEL,) = ROOT.glob(f"dist/tiepoint-{tiepoint.__version__}-*.whl")
(TARBALL,) = ROOT.glob(f"dist/tiepoint-{tiepoint.__version__}-*.tar.gz")
SYSTEM_PYTHON = shutil.which("python3", path=os.defpath)
# What a user has who runs pip: no environment of ours, but a conda installer for builds.
USERS_ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith("PYTHON") and name != "BUILD_ENV"
} | {"PATH": os.environ["SYSTEM_PATH"]}


def new_venv(folder, *requirements, python=SYSTEM_PYTHON):
    command(python, "-m", "venv", folder, env=USERS_ENVIRONMENT)
    install(folder, *requirements)
    return folder


def install(venv, *arguments):
    pip = [venv / "bin" / "pip", "install", "--no-compile"]
    command(*pip, *arguments, env=USERS_ENVIRONMENT, cwd=venv, timeout=1500)


def assert_works(venv, folder, *modules):
    """Runs the job with nothing of the toolchain in its environment or its memory."""
    script = shutil.copy(JOB, folder)
    environment = {"PATH": f"{venv}/bin:{os.defpath}", "HOME": str(folder)}
    maps = command(venv / "bin" / "python", script, folder, *modules, env=environment, cwd=folder)
    assert f"{venv}/lib" in maps.stdout and "/tiepoint/_libs/libgrpc" in maps.stdout
    assert os.environ["BUILD_ENV"] not in maps.stdout and str(ROOT) not in maps.stdout


@pytest.fixture(scope="module")
def with_torch(tmp_path_factory):
    venv = new_venv(tmp_path_factory.mktemp("torch"), "torch", "grpcio", "numpy")
    yield venv
    shutil.rmtree(venv)


@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_it_works_beside_torch_and_grpcio_in_either_order(with_torch, tmp_path, source):
    requirement = WHEEL if source == "wheel" else f"git+file://{ROOT}"
    install(with_torch, "--force-reinstall", "--no-deps", "--no-cache-dir", requirement)
    for order in (["tiepoint", "torch", "grpc"], ["grpc", "torch", "tiepoint"]):
        (tmp_path / order[0]).mkdir()
        assert_works(with_torch, tmp_path / order[0], *order)


def test_a_clone_installs_with_numpy_alone(tmp_path):
    command("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    venv = new_venv(tmp_path / "venv", tmp_path / "clone")
    shutil.rmtree(tmp_path / "clone")
    assert_works(venv, tmp_path)


@pytest.mark.parametrize(
    "python", [os.environ["PYTHON310_ENV"] + "/bin/python", sys.executable], ids=["3.10", "abi3"]
)
def test_the_one_wheel_serves_other_pythons(tmp_path, python):
    assert_works(new_venv(tmp_path / "venv", WHEEL, python=python), tmp_path)


def test_the_wheel_runs_on_glibc_2_28():
    assert "manylinux_2_28_" in WHEEL.name
    versions = set()
    with zipfile.ZipFile(WHEEL) as wheel:
        for name in wheel.namelist():
            if (contents := wheel.read(name)).startswith(b"\x7fELF"):
                versions |= set(map(int, re.findall(rb"\0GLIBC_2\.(\d+)", contents)))
    assert max(versions) <= 28
    # auditwheel's own verdict counts our private libstdc++ as the system's. So what it finds is
    # held against its definition of the tag here, without the libraries that the wheel carries.
    tools = Path(os.environ["BUILD_ENV"])
    shown = " ".join(command(tools / "bin/auditwheel", "show", WHEEL).stdout.split())
    found = re.findall(r"(\S+) with versions {(.+?)}", shown)
    needs = {name: re.findall(r"'(.+?)'", text) for name, text in found if "-tiepoint" not in name}
    policies = next(tools.glob("lib/python*/site-packages/auditwheel/policy/manylinux-policy.json"))
    [policy] = [one for one in json.loads(policies.read_text()) if one["name"] == "manylinux_2_28"]
    allowed = policy["symbol_versions"][platform.machine()]
    assert "libc.so.6" in needs, shown
    for library, symbols in needs.items():
        assert library in policy["lib_whitelist"] or library.startswith("ld-linux")
        for family, version in (symbol.split("_", 1) for symbol in symbols):
            assert version in allowed[family], (library, family, version)


def test_the_wheel_has_its_types_and_licenses():
    names = {Path(name).name for name in zipfile.ZipFile(WHEEL).namelist()}
    assert {"py.typed", "_native.pyi", "LICENSE", "THIRD_PARTY"} <= names


PROGRAM = """
#include <iostream>
#include "tiepoint/client/checkpointer.h"
#include "tiepoint/client/run_client.h"
#include "tiepoint/copy/copying.h"

int main(int, char** argv) {
  float values[3] = {1, 2, 3};
  tiepoint::State state;
  state.model.Add("w", tiepoint::Tensor::Whole(tiepoint::DType::kF32, {3}, values));
  state.values = tiepoint::Value::Dict({{"epoch", tiepoint::Value::Int(4)}});
  auto checkpointer = tiepoint::Checkpointer::Join(argv[1]).value();
  const auto saved = checkpointer->Save("a", state);
  std::cout << saved.status() << " " << checkpointer->Save("a", state).status().code();
  const auto opened = tiepoint::RunClient::Connect(argv[1]).value().Open("a").value();
  return tiepoint::CopyCheckpoint(opened, argv[1], {.name = "copy"}).ok() ? 0 : 1;
}
"""


def test_the_library_exports_all_of_its_public_interface_and_no_more():
    def symbols(*options):
        library = ROOT / "bazel-bin/tools/packaging/libtiepoint.so"
        lines = command("nm", "--demangle", "--defined-only", *options, library).stdout.splitlines()
        names = {line.split(maxsplit=2)[2].partition("(")[0] for line in lines if line[17] in "tT"}
        return {re.sub(r"\[abi:\w+\]", "", name) for name in names}

    headers = " ".join(map(Path.read_text, ROOT.glob("bazel-bin/*/_virtual_includes/*/*/*/*.h")))
    words = set(re.findall(r"\w+", re.sub("//.*", "", headers)))
    exported = symbols("--dynamic")
    assert all(set(re.findall(r"\w+", name)) <= words for name in exported)
    classes = "Checkpoint|Checkpointer|PendingSave|RunClient|StateDict|Tensor|Value"
    methods = {name for name in symbols() if re.fullmatch(rf"tiepoint::({classes})::\w+", name)}
    # A user's compiler writes that one by itself.
    assert methods - exported <= {"tiepoint::StateDict::StateDict"} and len(methods) > 40


def test_the_tarball_works_wherever_it_is_unpacked(tmp_path, folder):
    with tarfile.open(TARBALL) as archive:
        archive.extractall(tmp_path, filter="data")
    prefix = tmp_path / TARBALL.name.removesuffix(".tar.gz")
    environment = {
        "PATH": f"{prefix}/bin:{os.defpath}",
        "PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig",
    }
    (tmp_path / "save.cc").write_text(PROGRAM)
    compile_it = "g++ -std=c++20 save.cc -o save $(pkg-config --cflags --libs tiepoint)"
    command("sh", "-c", compile_it, env=environment, cwd=tmp_path)
    assert command(tmp_path / "save", folder, env=environment).stdout == "OK ALREADY_EXISTS"
    command("tiepoint", "verify", folder / "copy", env=environment)
    for program in (tmp_path / "save", *prefix.glob("bin/*")):
        libraries = command("ldd", program, env=environment).stdout
        assert os.environ["BUILD_ENV"] not in libraries and "not found" not in libraries
    loaded = tiepoint.open(folder).load()
    assert (loaded.model["w"].tolist(), loaded.extra) == ([1, 2, 3], {"epoch": 4})
