"""Runs that earlier releases have stored open today, and their programs are refused by name."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import tiepoint
from remote import MANY_ROWS, Job, stopped, wait_until


class Release(contextlib.ExitStack):
    """Leaving it ends all that it started."""

    def __init__(self, package, folder):
        super().__init__()
        self.package, self.folder = package, folder
        self.environment = os.environ | {
            "PYTHONPATH": str(package.parent),
            "PATH": f"{package / '_bin'}:{os.environ['PATH']}",
            "HOME": str(folder / "home"),
        }

    def start(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, env=self.environment, cwd=self.folder, **pipes)
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def command(self, *words):
        process = self.start("tiepoint", *words)
        output = process.communicate(timeout=60)[0]
        assert process.returncode == 0
        return output

    def refusal(self, *command):
        """The message of a program that must fail."""
        options = {"env": self.environment, "cwd": self.folder, "timeout": 60}
        result = subprocess.run(command, capture_output=True, text=True, **options)
        assert result.returncode != 0, result
        return result.stderr

    def daemon(self, *options):
        """Its process and address."""
        process = self.start("tiepointd", "--root=.", "--listen=127.0.0.1:0", *options)
        return process, process.stdout.readline().split()[-1]

    def job(self, target, ranks=2, rows=4, **options):
        if str(target).startswith("grpc:"):
            options["job_id"] = "job"
        return Job([self.start] * ranks, rows).join(target, **options)

    def store(self, target, *steps):
        job = self.job(target)
        for step in steps:
            job(f"save('step-{step}', {step})")
        job("ckpt.close()")


def package_of(number):
    return Path(os.environ[f"TIEPOINT_TEST_RELEASE_{number}"], "python/tiepoint")


@pytest.fixture(params=[1, 2], ids="release{}".format)
def old(request, tmp_path):
    with Release(package_of(request.param), tmp_path) as release:
        yield release


@pytest.fixture
def new(tmp_path):
    with Release(Path(tiepoint.__file__).parent, tmp_path) as release:
        yield release


def only_release(number):
    return pytest.mark.parametrize("old", [number], ids="release{}".format, indirect=True)


def test_the_committed_bytes_are_those_that_an_earlier_release_wrote(old, new, tmp_path):
    def committed(release, run, writers):
        address = release.daemon()[1]
        for _ in range(writers):
            release.daemon(f"--writer-of={address}")
        job = release.job(f"grpc://{address}/{run}", rows=MANY_ROWS)
        job("save('a', 1, files={'notes': 'text'})")
        job("ckpt.save('b', {f'{rank}.{i}': columns(i)[0] for i in range(3)}).name")
        files = (path for path in (tmp_path / run).glob("[ab]/**/*") if path.is_file())
        # The manifest has the time.
        kept = (path for path in files if path.name != "tiepoint.json")
        return {path.relative_to(tmp_path / run): path.read_bytes() for path in kept}

    expected = committed(old, "old", 0)
    assert len(expected) > 8
    assert committed(new, "new", 2) == expected


def leave_a_dead_attempt(release, folder):
    daemon, address = release.daemon("--coordinate-only")
    writer = release.daemon(f"--writer-of={address}")[0]
    job = release.job(f"grpc://{address}/{folder.name}", ranks=1)
    job("save('doomed')")
    job("ckpt.delete('doomed')")
    with stopped(writer):
        job.tell("save('doomed')", 0)
        wait_until(lambda: list(folder.glob(".tiepoint/staging/*/*.safetensors")))
        for process in (daemon, writer, *job.ranks):
            process.kill()
            process.wait()
    if release.package == package_of(1):
        # Its leases do not name their mount, so their locks prove nothing and they must expire.
        for lease in folder.glob(".tiepoint/leases/*"):
            os.utime(lease, (0, 0))


def test_an_earlier_run_resumes_saves_and_prunes(old, new, folder):
    first = old.job(folder)
    first("train(3)")
    first("ckpt.pin('step-1')", rank=0)
    first("ckpt.close()")
    first.join(folder.with_name("uninterrupted"))
    expected = first("train(5)")
    leave_a_dead_attempt(old, folder)

    job = new.job(folder, keep_last=2)
    assert job("train(5)") == expected
    assert job("names()") == ["step-1", "step-4", "step-5"]
    job("ckpt.close()")
    assert sorted(os.listdir(folder)) == [".tiepoint", "step-1", "step-4", "step-5"]
    assert not list(folder.glob(".tiepoint/staging/*"))
    assert job.warnings == []


def test_an_earlier_run_keeps_its_latest_whatever_the_steps(old, new, folder):
    old.store(folder, 30, 10, 20)
    assert new.job(folder)("load()") == old.job(folder)("load()") == 20


@only_release(2)
def test_what_was_rescued_copied_and_amended_opens(old, new, folder):
    job = old.job(folder, rescue=True)
    job("save('step-1', 1, files={'notes': 'text'})")
    job("save('step-2', 2, how='snapshot')")
    for rank in job.ranks:
        rank.kill()
    wait_until((folder / "step-2").exists)
    (folder / "step-1/notes").write_text("edited")
    old.command("amend", "run/step-1")
    old.command("cp", "run/step-1", "backup")
    assert new.job(folder)("load()") == 2
    assert new.job("backup")("load()") == 1
    for run in (folder, folder.with_name("backup")):
        assert tiepoint.open(run).read_file("step-1", "notes") == b"edited"
        new.command("verify", run / "step-1")


@only_release(2)
def test_a_nan_that_was_saved_last_is_no_longer_latest(old, new, folder):
    job = old.job(folder, ranks=1)
    for step, value in enumerate(["1", "nan"], 1):
        job(f"ckpt.save('step-{step}', {{'w': np.full(2, float({value!r}))}}, step={step}).step")
    assert job("ckpt.latest().step") == 2
    job("ckpt.close()")
    assert new.job(folder, ranks=1)("ckpt.latest().step") == 1


@pytest.mark.parametrize("name", ["step-50", "renamed"])
@pytest.mark.parametrize(("own", "other"), [("old", "old"), ("old", "new"), ("new", "old")])
def test_a_checkpoint_that_is_copied_in_is_passed_over(old, new, folder, own, other, name):
    releases = {"old": old, "new": new}
    releases[own].store(folder, 100, 200)
    releases[other].store("other", 10, 20, 30, 40, 50)
    shutil.copytree(folder.with_name("other") / "step-50", folder / name)
    job = new.job(folder, keep_last=1)
    if (releases[other].package, name) == (package_of(1), "step-50"):
        # Release 1 records no run, so under its saved name it passes for the run's own.
        assert job("load()") == 50
    else:
        assert job("load()") == 200
        assert any(name in warning for warning in job.warnings)
    job("save('step-300', 300)")
    assert job("load()") == 300
    assert set(job("names()")) == {"step-300"} | ({name} if job.warnings else set())


@pytest.mark.parametrize("ignored", [(), (".*",)])
def test_a_copy_of_a_run_of_both_releases_resumes_from_its_newest(old, new, folder, ignored):
    old.store("first", 1, 2)
    new.store("first", 3)
    shutil.copytree(folder.with_name("first"), folder, ignore=shutil.ignore_patterns(*ignored))
    job = new.job(folder)
    assert job("load()") == 3
    job("save('step-4', 4)")
    assert job("load()") == 4


@only_release(1)
@pytest.mark.parametrize("target", ["~", "~/ckpt", "run/step-1", "run/step-1/inner"])
def test_a_run_that_release_1_made_in_an_odd_place_still_opens(old, new, target):
    old.store("run", 1)
    old.store(target, 2)
    job = new.job(target)
    assert job("load()") == 2
    job("save('step-3', 3)")
    assert (old.folder / target / "step-3").is_dir()


def assert_names_both_protocols(message):
    assert message.count("speaks protocol") == 2 and "same release" in message, message


@pytest.mark.parametrize("old_end", ["client", "daemon"])
def test_a_job_and_a_daemon_of_different_releases_refuse_each_other(old, new, folder, old_end):
    client, daemon = (old, new) if old_end == "client" else (new, old)
    job = Job([client.start])
    outcomes = job.outcomes(f"join('grpc://{daemon.daemon()[1]}/run') or save('a')")
    assert_names_both_protocols(outcomes[0][1])
    assert not (folder / "a").exists()


def test_an_earlier_writer_is_refused(old, new):
    words = ["--root=.", "--listen=127.0.0.1:0", f"--writer-of={new.daemon()[1]}"]
    assert_names_both_protocols(old.refusal("tiepointd", *words))


def test_todays_command_refuses_an_earlier_daemon(old, new, folder):
    old.store(folder, 1)
    assert_names_both_protocols(new.refusal("tiepoint", "ls", f"grpc://{old.daemon()[1]}/run"))
