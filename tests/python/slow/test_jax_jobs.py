"""Several processes of JAX's, which find each other through jax.distributed."""

import concurrent.futures
import json
import re
import signal
import socket
import sys
from pathlib import Path

from ranks import command

JOB = Path(__file__).parents[1] / "jobs" / "jax_job.py"


def launch(target, processes, devices, **options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        options |= {"port": free.getsockname()[1], "processes": processes, "devices": devices}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]

    def run(process):
        return command(sys.executable, JOB, target, f"--process={process}", *words, check=False)

    with concurrent.futures.ThreadPoolExecutor(processes) as pool:
        return list(pool.map(run, range(processes)))


def result_of(ended):
    assert [one.returncode for one in ended] == [0] * len(ended), "".join(o.stderr for o in ended)
    return json.loads(re.search("result: (.*)", ended[0].stdout)[1])


def test_a_killed_job_resumes_exactly_and_loads_on_another_mesh(folder, served):
    unbroken = result_of(launch(served, 2, 2, steps=8))
    killed = launch(folder, 2, 2, steps=8, kill_in=6)
    assert {one.returncode for one in killed} == {-signal.SIGKILL}, killed[0].stderr
    # Step 5 was only in memory.
    resumed = result_of(launch(folder, 2, 2, steps=8))
    assert resumed == unbroken | {"steps": [6, 7, 8]} and resumed["shard"] == [3, 24]
    elsewhere = result_of(launch(folder, 3, 1, steps=8, axis=1))
    assert elsewhere == {"steps": [], "state": unbroken["state"], "shard": [12, 8]}
