"""How ranks find each other: under each launcher, and from each launcher's environment."""

import concurrent.futures
import os
import stat
import sys
import time
from pathlib import Path

import pytest

import tiepoint
from agents import Agents, free_port
from checks import numbered
from ranks import command, on_threads, torchrun
from tiepoint._launch import launchers as _launch, rendezvous as _rendezvous

JOBS = Path(__file__).parents[1] / "jobs"
NUMPY_JOB = JOBS / "numpy_job.py"


def assert_both_jobs_committed(target, world_size):
    saved = [(info.name, info.world_size) for info in tiepoint.open(target).list()]
    assert saved == [("first", world_size), ("second", world_size)]


def test_one_plain_process_needs_no_torch(folder):
    command(sys.executable, NUMPY_JOB, folder, 1)
    assert_both_jobs_committed(folder, 1)


def test_importing_the_package_imports_no_framework():
    script = "import sys, tiepoint; print({'torch', 'transformers', 'mpi4py'} & set(sys.modules))"
    assert command(sys.executable, "-c", script).stdout == "set()\n"


def test_mpirun_needs_neither_torch_nor_mpi(target):
    command("mpirun", "-n", 3, sys.executable, NUMPY_JOB, target, 3)
    assert_both_jobs_committed(target, 3)


def test_slurms_environment(target):
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    step |= {"SLURM_STEP_TASKS_PER_NODE": "2"}

    def task(rank):
        environment = os.environ | step | {"SLURM_PROCID": str(rank)}
        command(sys.executable, NUMPY_JOB, target, 2, env=environment)

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(task, range(2)))
    assert_both_jobs_committed(target, 2)


def test_torchrun_without_a_process_group(target):
    torchrun(2, NUMPY_JOB, target, 2, "--with-torch")
    assert_both_jobs_committed(target, 2)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_fails_the_other_and_the_restart_commits(folder, tmp_path, victim):
    torchrun(2, "--max-restarts=1", JOBS / "dying_job.py", folder, victim, tmp_path)
    (report,) = tmp_path.glob("*Error")
    # With rank 0, the coordinator is gone.
    lost_coordinator = ("UnavailableError", "OutcomeUnknownError")
    assert report.name in (("AbortedError",) if victim else lost_coordinator)
    assert tiepoint.open(folder).load("step-20").model["w"].tolist() == [1, 1, 1, 1]


def test_agents_that_count_restarts_differently_meet_again(folder, tmp_path):
    with Agents("c10d", folder, tmp_path) as agents:
        agents.run_first_launch()
        agents.crash(1)
        assert agents.assert_resumed() == [0, 1]


def test_accelerate_launch_with_a_plain_module_around_roberta(folder):
    environment = os.environ | {"PYTHONPATH": f"{JOBS.parent}:{os.environ['PYTHONPATH']}"}
    # --multi_gpu only selects the launcher that starts several processes; the job asks for the CPU.
    options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    command("accelerate", "launch", *options, JOBS / "accelerate_job.py", folder, env=environment)
    assert tiepoint.open(folder).latest().world_size == 2


def test_a_coordinator_address_needs_no_rendezvous(folder):
    options = {"coordinator": f"127.0.0.1:{free_port()}", "job_id": None}
    infos = on_threads(folder, 2, lambda ckpt: ckpt.save("a", {"w": numbered(2)}), **options)
    assert infos[0] == infos[1]
    assert not (folder / ".tiepoint" / "rendezvous").exists()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1, False, "")),
        ("RANK=3 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 MASTER_ADDR=node0", (3, 8, False, "node0")),
        ("RANK=3 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4 MASTER_ADDR=localhost", (3, 8, False, "")),
        ("RANK=1 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1", (1, 2, True, "")),
        ("PMI_RANK=1 PMI_SIZE=4 MPI_LOCALNRANKS=4", (1, 4, True, "")),
        (
            "PADDLE_TRAINER_ID=1 PADDLE_TRAINERS_NUM=2 PADDLE_TRAINER_ENDPOINTS=a:1,b:1",
            (1, 2, False, "a"),
        ),
        # The script of a batch job is one process, however many tasks the job has.
        ("SLURM_PROCID=0 SLURM_NTASKS=8", (0, 1, False, "")),
        ("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_STEP_ID=4294967290", (0, 1, False, "")),
        ("SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_STEP_ID=0", (5, 8, False, "")),
        # The innermost launcher counts.
        ("SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_STEP_ID=0 RANK=9 WORLD_SIZE=16", (9, 16, False, "")),
    ],
)
def test_what_a_launchers_environment_says(variables, expected):
    launch = _launch.detect(dict(pair.split("=") for pair in variables.split()))
    assert (launch.rank, launch.world_size, launch.single_host, launch.host) == expected


@pytest.mark.parametrize(
    ("common", "launches"),
    [
        (
            "SLURM_PROCID=0 SLURM_NTASKS=2 SLURM_JOB_ID=7",
            ["SLURM_STEP_ID=0", "SLURM_STEP_ID=1", "SLURM_STEP_ID=0 SLURM_RESTART_COUNT=1"],
        ),
        (
            "RANK=0 WORLD_SIZE=2 TORCHELASTIC_USE_AGENT_STORE=False TORCHELASTIC_RESTART_COUNT=0",
            ["MASTER_PORT=4001", "MASTER_PORT=4002"],
        ),
    ],
)
def test_a_restart_has_another_job_id(common, launches):
    environments = [dict(p.split("=") for p in f"{common} {own}".split()) for own in launches]
    assert len({_launch.detect(environment).job_id for environment in environments}) == len(
        launches
    )


def test_a_variable_that_is_no_number_is_named():
    with pytest.raises(tiepoint.UsageError, match="WORLD_SIZE.*'many'"):
        _launch.detect({"RANK": "0", "WORLD_SIZE": "many"})


@pytest.mark.parametrize(("rank", "cause"), [(0, "ranks 1, 2 did not"), (1, "rank 0 did not")])
def test_a_rendezvous_names_who_is_missing_and_leaves_nothing(folder, rank, cause):
    with pytest.raises(tiepoint.TimeoutError, match=cause):
        tiepoint.Checkpointer(folder, rank=rank, world_size=3, timeout=0.1)
    assert list((folder / ".tiepoint" / "rendezvous").iterdir()) == []


def test_what_a_dead_job_left_at_the_rendezvous_is_not_believed(folder):
    def meet(rank, message):
        return _rendezvous.through_folder(str(folder), "same", rank, 2, 60)(message)

    def first(pattern):
        for _ in range(6000):
            if found := list(folder.glob(".tiepoint/rendezvous/" + pattern)):
                return found[0]
            time.sleep(0.01)
        raise AssertionError(f"no {pattern} appeared")

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        asking = pool.submit(meet, 1, b"")
        question = first("*.ask")
        dead = question.with_name(question.name.rpartition("-")[0] + "-dead.ask")
        assert (meet(0, b"old"), asking.result()) == (b"old", b"old")

        dead.touch()
        dead.with_suffix(".answer").write_bytes(b"stale")
        dead.with_name(dead.name.replace("dead", "gone")).touch()
        answering = pool.submit(meet, 0, b"new")
        # An answer holds the access token.
        assert stat.S_IMODE(first("*gone.answer").stat().st_mode) == 0o600
        assert not answering.done()
        assert (meet(1, b""), answering.result()) == (b"new", b"new")
