"""Today's programs with those of release 1, and with the runs that they store."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import tiepoint
from checks import assert_same, on_disk, weights
from models import tiny
from remote import MANY_ROWS, Job, bytes_written, stopped, wait_until


class Release(contextlib.ExitStack):
    """Leaving it ends all that it started."""

    def __init__(self, package, folder):
        super().__init__()
        self.folder = folder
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


@pytest.fixture
def old(tmp_path):
    with Release(Path(os.environ["TIEPOINT_TEST_RELEASE_1"], "python/tiepoint"), tmp_path) as it:
        yield it


@pytest.fixture
def new(tmp_path):
    with Release(Path(tiepoint.__file__).parent, tmp_path) as release:
        yield release


@pytest.fixture
def release(request):
    return request.getfixturevalue


MIXED = [("old", "new"), ("new", "old")]


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize(("client", "daemon"), MIXED)
def test_ranks_work_with_the_other_releases_daemon(release, client, daemon, transport):
    target = f"grpc://{release(daemon).daemon()[1]}/run"
    job = release(client).job(target, keep_last=2, transport=transport)
    assert job("ckpt.latest()") is None
    job("save('a', 1, files={'notes': 'text'})")
    job("ckpt.pin('a')", rank=1)
    for step, name in enumerate("bcd", 2):
        job(f"save({name!r}, {step})")
    assert job("names()") == ["a", "c", "d"]
    assert (job("load()"), job("load('a')")) == (4, 1)
    job("ckpt.verify()")
    assert job("ckpt.read_file('a', 'notes').decode()") == "text"
    assert job(f"tiepoint.open({target!r}).load().info.step") == 4
    assert "exists" in job.refused("save('d')")
    job("ckpt.close()")
    assert job.warnings == []


@pytest.mark.parametrize(("client", "daemon"), MIXED)
def test_the_command_works_with_the_other_releases_daemon(release, folder, client, daemon):
    release(daemon).store(folder, 1, 2)
    address, command = f"grpc://{release(daemon).daemon()[1]}", release(client).command
    assert "step-2" in command("ls", address)
    command("status", address)
    for verb in ("show", "verify", "pin", "unpin", "rm"):
        command(verb, f"{address}/run/step-1")
    command("export", f"{address}/run/latest", "exported")
    command("import", "exported", f"{address}/run/imported")
    assert [info.name for info in tiepoint.open(folder).list()] == ["step-2", "imported"]


def test_the_committed_bytes_are_those_that_release_1_wrote(old, new, tmp_path):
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


def test_what_release_1s_daemon_lacks_is_named(old, new):
    job = new.job(f"grpc://{old.daemon()[1]}/run")
    for step in range(3):
        job(f"save('best', {step}, overwrite={step > 0})")
    [warning] = job.warnings
    assert "KEEPS_OTHERS_FILES" in warning
    assert job("load()") == 2
    assert "PruneCheckpoint" in job.refused("ckpt._prune('best')", rank=0)


def test_todays_daemon_keeps_a_users_file_when_release_1_overwrites(old, new, folder):
    job = old.job(f"grpc://{new.daemon()[1]}/run")
    job("save('best')")
    (folder / "best/notes").write_text("mine")
    job("save('best', 1, overwrite=True)")
    assert job("load()") == 1
    assert (folder / "best/notes").read_text() == "mine"


@pytest.mark.parametrize("coordinator", ["old", "new"])
def test_writers_and_ranks_of_both_releases_share_a_save(release, old, new, coordinator):
    address = release(coordinator).daemon("--coordinate-only")[1]
    writers = [one.daemon(f"--writer-of={address}")[0] for one in (old, new)]
    job = Job([old.start, new.start], MANY_ROWS).join(f"grpc://{address}/run", job_id="job")

    def both_write():
        before = list(map(bytes_written, writers))
        job("save(f'save-{len(names())}', 7)")
        return all(bytes_written(w) > at + 8e6 for w, at in zip(writers, before, strict=True))

    wait_until(both_write)
    assert job("load()") == 7
    for one in (old, new):
        one.command("verify", "run/latest")
    assert job.warnings == []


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


def test_a_run_of_release_1_resumes_saves_and_prunes(old, new, folder):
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


@pytest.mark.parametrize("name", ["step-50", "renamed"])
@pytest.mark.parametrize("other", ["old", "new"])
@pytest.mark.parametrize("own", ["old", "new"])
def test_a_checkpoint_that_is_copied_in_is_passed_over(release, new, folder, own, other, name):
    release(own).store(folder, 100, 200)
    release(other).store("other", 10, 20, 30, 40, 50)
    shutil.copytree(folder.with_name("other") / "step-50", folder / name)
    job = new.job(folder, keep_last=1)
    if (other, name) == ("old", "step-50"):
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


def test_release_1_lists_loads_and_saves_in_a_run_of_todays(old, new, folder):
    new.store(folder, 1, 2, 3)
    new.command("pin", "run/step-1")
    job = old.job(folder, keep_last=2)
    assert job("names()") == ["step-1", "step-2", "step-3"]
    assert job("load()") == 3
    job("save('step-4', 4)")
    assert job("names()") == ["step-1", "step-3", "step-4"]
    job("ckpt.close()")
    old.command("verify", "run/step-3")

    job = new.job(folder, keep_last=1)
    assert job("load()") == 4
    job("save('step-5', 5)")
    assert job("names()") == ["step-1", "step-5"]
    assert job.warnings == []


@pytest.mark.parametrize("target", ["~", "~/ckpt", "run/step-1", "run/step-1/inner"])
def test_a_run_that_release_1_made_in_an_odd_place_still_opens(old, new, target):
    old.store("run", 1)
    old.store(target, 2)
    job = new.job(target)
    assert job("load()") == 2
    job("save('step-3', 3)")
    assert (old.folder / target / "step-3").is_dir()


def test_release_1_loads_a_model_under_published_names_and_its_daemon_warns(old, folder):
    model = tiny("mixtral")
    with tiepoint.Checkpointer(folder) as ckpt:
        assert "model.layers.0.block_sparse_moe.experts.0.w1.weight" in on_disk(
            ckpt.save("a", model)
        )
    assert "a" in old.command("ls", folder).split()
    old.command("verify", folder / "a")
    script = f"""
import sys
sys.path.append({str(Path(__file__).parents[1])!r})
import checks, models, tiepoint
tiepoint.open({str(folder)!r}).load("a", model := models.tiny("mixtral", seed=1))
checks.assert_same(checks.weights(model), checks.weights(models.tiny("mixtral")))
"""
    assert old.start("python", "-c", script).wait(240) == 0

    with (
        tiepoint.Checkpointer(f"grpc://{old.daemon()[1]}/served") as ckpt,
        pytest.warns(tiepoint.CheckpointWarning, match="lacks the capability ASSEMBLIES"),
    ):
        assert_same(on_disk(ckpt.save("a", model)), weights(model))


def test_release_1s_daemon_is_named_where_it_cannot_rescue_or_copy(old, ckpt):
    target = f"grpc://{old.daemon()[1]}/other"
    with pytest.raises(tiepoint.Error, match="lacks the capability PREEMPTION"):
        tiepoint.Checkpointer(target, rescue=True)
    with pytest.raises(tiepoint.Error, match="lacks the capability COPIES"):
        tiepoint.copy(ckpt.save("a", {}).path, target)
    with tiepoint.Checkpointer(target) as through_it:
        info = through_it.save("a", {})
    assert (info.nan, info.timings) == (None, None)


def test_release_1_reads_what_was_rescued_copied_and_amended(old, folder, tmp_path):
    with tiepoint.Checkpointer(folder, rescue=True) as ckpt:
        ckpt.snapshot("a", tiny("llama"))
        ckpt.request_stop()
    (folder / "a/config.json").write_text("{}")
    tiepoint.amend(folder / "a")
    for path in (folder / "a", tiepoint.copy(folder / "a", tmp_path / "copy").path):
        assert old.command("verify", path) == "verified a\n"
