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
@pytest.mark.parametrize("node", [0, 1])
@pytest.mark.parametrize("fault", ["crash", "replace"])
@pytest.mark.parametrize("backend", ["c10d", "unshared", "static"])
def test_a_job_resumes_and_commits(backend, fault, node, group, folder, tmp_path):
    recover(backend, fault, node, folder, tmp_path, *["--group"] * (group == "group"))
