"""Two torchrun agents come back from a crashed worker and from a replaced node."""

import itertools
import os
import sys
import uuid
from pathlib import Path

import pytest
import torch

from agents import Agents
from checks import assert_same
from ranks import command

JOBS = Path(__file__).parents[1] / "jobs"


@pytest.fixture
def bucket():
    return f"{os.environ['TIEPOINT_TEST_S3']}/{uuid.uuid4().hex}"


def recover(backend, fault, node, target, signals, *arguments):
    with Agents(backend, target, signals, *arguments) as agents:
        agents.run_first_launch()
        getattr(agents, fault)(node)
        agents.assert_resumed()


@pytest.mark.parametrize("group", ["alone", "group"])
@pytest.mark.parametrize(
    ("backend", "fault", "node"),
    # torchrun itself does not come back from the others. A static store dies with node 0, and a
    # surviving c10d agent does not tell a new one where the shared store is.
    [
        *(
            (backend, "crash", node)
            for backend in ("c10d", "unshared", "static")
            for node in (0, 1)
        ),
        ("unshared", "replace", 0),
        ("unshared", "replace", 1),
        ("c10d", "replace", 0),
        ("static", "replace", 1),
    ],
)
def test_a_job_resumes_and_commits(backend, fault, node, group, folder, tmp_path):
    recover(backend, fault, node, folder, tmp_path, *["--group"] * (group == "group"))


@pytest.mark.parametrize(
    ("kind", "backend", "fault", "arguments"),
    [
        ("served", "c10d", "crash", ""),
        ("served", "c10d", "crash", "--job-id=same"),
        ("served", "unshared", "replace", "--job-id=same"),
        ("served", "static", "replace", "--group"),
        ("bucket", "c10d", "crash", ""),
        ("bucket", "unshared", "replace", "--group"),
    ],
)
def test_other_targets_resume_and_commit(kind, backend, fault, arguments, request, tmp_path):
    recover(backend, fault, 1, request.getfixturevalue(kind), tmp_path, *arguments.split())


@pytest.mark.parametrize("kind", ["loop", "trainer"])
def test_a_job_with_keepers_is_killed_three_times_and_loses_a_step_each(kind, tmp_path):
    def train(name, *kills):
        (folder := tmp_path / name).mkdir()
        job = JOBS / "preempted_job.py"
        with Agents("unshared", folder / "run", folder, kind, *kills, job=job) as agents:
            for node in range(2):
                agents.start(node)
            assert [agent.wait(300) for agent in agents.agents.values()] == [0, 0]
        return torch.load(folder / "final.pt"), list(
            map(int, (folder / "steps").read_text().split())
        )

    expected, _ = train("unbroken")
    final, steps = train("killed", "3:0", "8:1", "12:0")
    assert_same(final, expected)
    # A rank may begin one more step before it finds the other dead, but cannot finish that.
    jumps = [(a, b) for a, b in itertools.pairwise(steps) if b != a + 1]
    assert [again for _, again in jumps] == [3, 8, 12]


@pytest.mark.parametrize(("kind", "rounds"), [("folder", 300), ("served", 170), ("bucket", 30)])
def test_jobs_that_are_killed_at_random_resume_from_their_last_snapshot(kind, rounds, request):
    target = request.getfixturevalue(kind)
    print(command(sys.executable, JOBS / "rescue_chaos.py", target, rounds, 2, timeout=900).stdout)
