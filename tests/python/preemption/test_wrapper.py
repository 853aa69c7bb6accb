"""`tiepoint run`, and notices that are sent to more than the rank."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import programs
import tiepoint
from ranks import command

JOB = Path(__file__).parents[1] / "jobs/wrapped_job.py"
RUN = ["tiepoint", "run"]
TORCHRUN = ["torchrun", "--nproc-per-node=2", "--max-restarts=3", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
# All that runs in it ends with its first process, as in a container.
CONTAINER = ["unshare", "--map-current-user", "--pid", "--fork", "--kill-child", "--mount-proc"]


@contextlib.contextmanager
def started(*words, ranks=1):
    """Gives the process once that many ranks train. Their ids are in its `ranks`."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | {"text": True}
    with subprocess.Popen(list(map(str, words)), start_new_session=True, **pipes) as process:
        try:
            process.ranks = [int(process.stdout.readline().split()[1]) for _ in range(ranks)]
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def child_of(pid):
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])


def latest(folder):
    info = tiepoint.open(folder).latest()
    return info and info.name


@pytest.mark.parametrize("program", [programs.NATIVE, programs.IN_PYTHON], ids=["native", "wheel"])
def test_the_command_gets_its_words_its_input_and_its_status(program):
    words = ["--help", "--json", "ls", "export", "a b", "", "--"]
    script = ["sh", "-c", 'cat; printf "<%s>" "$@"; exit 3', "sh", *words]
    result = subprocess.run([*program, "run", *script], input=b"in", capture_output=True)
    expected = "in" + "".join(f"<{word}>" for word in words)
    assert (result.returncode, result.stdout.decode(), result.stderr) == (3, expected, b"")


def test_the_command_inherits_no_descriptor_and_no_treatment_of_signals():
    for look in (["grep", "^Sig[BI]", "/proc/self/status"], ["ls", "/proc/self/fd"]):
        assert command(*RUN, "--", *look).stdout == command(*look).stdout


@pytest.mark.parametrize(
    ("name", "cause"), [("missing", "No such file or directory"), ("", "Permission denied")]
)
def test_a_command_that_cannot_start_is_named(tmp_path, name, cause):
    message = programs.refused("run", tmp_path / name, code=127)
    assert message == f"tiepoint: cannot start '{tmp_path / name}': {cause}\n"


@pytest.mark.parametrize(("name", "cause"), [("./job", "Windows line ends"), ("job", "the PATH")])
def test_a_script_that_exists_is_not_called_missing(tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    Path("job").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    Path("job").chmod(0o755)
    assert cause in programs.refused("run", name, code=127)


@pytest.mark.parametrize(
    "words", [[], ["--"], ["--grace=3", "true"], ["--rescue-after=soon", "true"]]
)
def test_a_line_without_a_command_is_refused(words):
    assert programs.refused("run", *words, code=2)


@pytest.mark.parametrize("number", ["SIGTERM", "SIGUSR1", "SIGUSR2", "SIGINT", "SIGHUP"])
def test_a_signal_is_passed_on_while_no_rank_takes_notices(number):
    sleeper = ["env", "--default-signal", "sh", "-c", "echo training $$; exec sleep 60"]
    with started(*RUN, *sleeper) as wrapper:
        wrapper.send_signal(signal.Signals[number])
        assert wrapper.wait(30) == 128 + signal.Signals[number]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_notice_is_saved_and_nothing_runs_after_it(folder, send, number):
    script = ["sh", "-c", '"$@"; echo finished', "sh", sys.executable, JOB, folder]
    with started(*RUN, *script) as wrapper:
        send(wrapper.pid, number)
        told = "tiepoint: the ranks have been told to save and stop\n"
        assert wrapper.communicate(timeout=30) == ("closed\n", told)
    assert (wrapper.returncode, latest(folder)) == (75, "stopped")


@pytest.mark.parametrize(
    ("send", "number", "words"),
    [(os.kill, signal.SIGTERM, ["exit-75"]), (os.killpg, signal.SIGUSR1, ["fork"])],
)
def test_torchrun_neither_dies_of_a_notice_nor_starts_again(folder, send, number, words):
    with started(*RUN, *TORCHRUN, JOB, folder, *words, ranks=2) as wrapper:
        send(wrapper.pid, number)
        output, errors = wrapper.communicate(timeout=60)
    assert (wrapper.returncode, latest(folder), output) == (75, "stopped", "closed\n" * 2)
    assert "Traceback" not in errors


def test_a_stop_that_one_rank_was_told_of_ends_the_launcher_too(folder):
    script = ["sh", "-c", '"$@"; echo finished', "sh", sys.executable, JOB, folder]
    with started(*RUN, *script) as wrapper:
        os.kill(wrapper.ranks[0], signal.SIGTERM)
        assert (wrapper.communicate(timeout=30)[0], wrapper.returncode) == ("closed\n", 75)


def test_a_launcher_may_stop_its_ranks_in_order_to_start_others(folder):
    """So does torchrun when a node joins."""
    script = '"$@" & read; kill $!; wait; "$1" -c "import tiepoint; tiepoint.Checkpointer(\'$3\')"'
    words = [*RUN, "bash", "-c", script, "bash", sys.executable, JOB, folder]
    with started(*words) as wrapper:
        wrapper.communicate("\n", timeout=30)
    assert (wrapper.returncode, latest(folder)) == (0, "stopped")


def test_a_stop_without_a_save_is_a_failure(folder):
    with started(*RUN, sys.executable, JOB, folder, "unsaved") as wrapper:
        wrapper.terminate()
        assert (wrapper.wait(30), latest(folder)) == (1, None)


def test_ranks_that_lose_their_launcher_save_and_end(folder):
    script = ["sh", "-c", '"$@"; exit', "sh", sys.executable, JOB, folder, "linger"]
    with started(*RUN, *script) as wrapper:
        os.kill(child_of(wrapper.pid), signal.SIGKILL)
        assert (wrapper.wait(30), latest(folder)) == (75, "stopped")
        os.set_blocking(wrapper.stdout.fileno(), False)
        assert wrapper.stdout.readline() == "closed\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_container_ends_only_after_the_rescue(folder, number):
    with started(*CONTAINER, *RUN, sys.executable, JOB, folder, "deaf") as container:
        wrapper = child_of(container.pid)
        os.kill(wrapper if number == signal.SIGTERM else child_of(wrapper), number)
        assert container.communicate(timeout=60) == ("", "")
    assert (container.returncode, latest(folder)) == (128 + number, "snapshot")


def test_without_the_wrapper_a_container_is_told_that_it_cannot_be_rescued(folder):
    script = f"import tiepoint; tiepoint.Checkpointer({str(folder)!r}, rescue=True).close()"
    assert "start it as `tiepoint run" in command(*CONTAINER, sys.executable, "-c", script).stderr


@pytest.mark.parametrize("fate", [signal.SIGCONT, signal.SIGKILL])
def test_a_keeper_of_the_users_own_is_waited_for_too(folder, monkeypatch, fate):
    monkeypatch.setenv("TIEPOINT_KEEPER", address := f"@wrapped-{os.getpid()}")
    with (
        started("tiepointd", "--keeper", address, ranks=0) as keeper,
        started(*RUN, sys.executable, JOB, folder, "deaf") as wrapper,
    ):
        keeper.send_signal(signal.SIGSTOP)
        os.kill(wrapper.ranks[0], signal.SIGKILL)
        with pytest.raises(subprocess.TimeoutExpired):
            wrapper.wait(1)
        keeper.send_signal(fate)
        is_reported = "its keeper has ended" in wrapper.communicate(timeout=60)[1]
    expected = ("snapshot", False) if fate == signal.SIGCONT else (None, True)
    assert (wrapper.returncode, latest(folder), is_reported) == (137, *expected)


def test_a_rescue_that_fails_is_reported(folder):
    with started(*RUN, sys.executable, JOB, folder, "deaf") as wrapper:
        folder.rename(folder.with_name("moved"))
        folder.touch()
        os.kill(wrapper.ranks[0], signal.SIGKILL)
        assert "is not known to be committed" in wrapper.communicate(timeout=60)[1]


@pytest.mark.parametrize(
    ("words", "outcome"), [(["stuck"], (75, "snapshot")), (["slow"], (75, "stopped"))]
)
def test_a_step_is_cut_short_only_if_there_is_a_snapshot(folder, words, outcome):
    with started(*RUN, "--rescue-after", 0.2, sys.executable, JOB, folder, *words) as wrapper:
        wrapper.terminate()
        assert (wrapper.wait(25), latest(folder)) == outcome


def test_a_second_sigterm_ends_a_job_that_is_stuck_and_its_snapshot_is_rescued(folder):
    with started(*RUN, sys.executable, JOB, folder, "stuck") as wrapper:
        for _ in range(2):
            wrapper.terminate()
            time.sleep(1)
        assert (wrapper.wait(90), latest(folder)) == (137, "snapshot")


@pytest.mark.parametrize(
    "words", [["fork"], ["spawn"], ["forkserver"], ["fork", "early"]], ids="-".join
)
def test_a_loaders_worker_outlives_a_notice_to_the_group_without_the_wrapper(folder, words):
    with started(sys.executable, JOB, folder, *words) as rank:
        os.killpg(rank.pid, signal.SIGTERM)
        output, errors = rank.communicate(timeout=60)
    assert (rank.returncode, output, latest(folder)) == (0, "closed\n", "stopped"), errors


@pytest.mark.parametrize("role", ["coordinator", "writer", "keeper"])
def test_no_role_of_the_daemon_dies_of_a_warning(daemon, role):
    serve = ["--root", daemon.root, "--listen=127.0.0.1:0"]
    words = {
        "coordinator": serve,
        "writer": [*serve, "--writer-of", daemon.address],
        "keeper": [f"--keeper=@warned-{os.getpid()}"],
    }
    with started("tiepointd", *words[role], ranks=0) as process:
        process.stdout.readline()
        for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
            process.send_signal(number)
        assert process.wait(30) == 0
