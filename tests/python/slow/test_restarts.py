"""Two torchrun agents come back from a crashed worker and from a replaced node."""

import os
import uuid

import pytest

from agents import Agents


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
