"""deploy/prometheus on a real Prometheus, which scrapes a daemon on loopback."""

import contextlib
import json
import signal
import subprocess
import time
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
import pytest

import tiepoint
from bench.testbed import stop, until

RULES = Path(__file__).parents[2] / "deploy/prometheus/alerts.yaml"


def get(address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError):
        return direct.open(f"http://127.0.0.1:{address}", timeout=30).read().decode()


def query(expression):
    answer = until(lambda: get(f"9090/api/v1/query?query={urllib.parse.quote(expression)}"), "it")
    return [series["metric"] for series in json.loads(answer)["data"]["result"]]


def firing(run):
    alerts = query(f'ALERTS{{alertstate="firing", run="{run}"}}')
    return {(alert["alertname"], alert.get("cause")) for alert in alerts}


@pytest.fixture(scope="module")
def prometheus(cluster):
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [
            {"job_name": "tiepoint", "static_configs": [{"targets": ["127.0.0.1:7462"]}]}
        ],
    }
    (cluster.folder / "prometheus.yaml").write_text(json.dumps(settings))
    return cluster.service(
        "prometheus",
        "prometheus",
        "--web.listen-address=127.0.0.1:9090",
        f"--config.file={cluster.folder}/prometheus.yaml",
        f"--storage.tsdb.path={cluster.folder}/prometheus",
    )


@pytest.fixture
def fail_in_a_new_daemon(cluster, prometheus, tmp_path):
    """Its disk holds 4 MB. Prometheus sees the daemon only after the failures, and then it ends."""
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "small", tmp_path], check=True)

    def fail(run, error, times):
        prometheus.send_signal(signal.SIGSTOP)
        options = f"--root={tmp_path} --listen=127.0.0.1:7461 --metrics=127.0.0.1:7462"
        daemon = cluster.service("tiepointd", "tiepointd", *options.split())
        until(lambda: get("7462/metrics"), "the daemon")
        with tiepoint.Checkpointer(f"grpc://127.0.0.1:7461/{run}") as ckpt:
            if error is tiepoint.ExistsError and not ckpt.latest():
                ckpt.save("a", {})
            for _ in range(times):
                with pytest.raises(error):
                    ckpt.save("a", {"w": np.zeros(1 << 20)})
        ours = [line for line in get("7462/metrics").splitlines(True) if "tiepoint_" in line]
        subprocess.run(["promtool", "check", "metrics"], input="".join(ours), text=True, check=True)
        prometheus.send_signal(signal.SIGCONT)
        since = time.time() + 1
        until(lambda: query(f"up == 1 and timestamp(up) > {since}"), "a scrape")
        stop(daemon)
        until(lambda: query("up == 0"), "the daemon to be missed")

    yield fail
    prometheus.send_signal(signal.SIGCONT)
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_the_rules_pass_their_own_tests():
    subprocess.run(["promtool", "test", "rules", RULES.with_name("alerts_test.yaml")], check=True)


def test_a_first_save_on_a_full_disk_raises_an_alert(fail_in_a_new_daemon):
    fail_in_a_new_daemon("full", tiepoint.StorageError, 1)
    assert until(lambda: firing("full"), "an alert") == {("TiepointStorageFailing", "storage")}
    until(lambda: query('ALERTS{alertname="TiepointDown"}'), "the alert for the daemon's end")


def test_failures_of_any_cause_count_from_the_first(fail_in_a_new_daemon):
    fail_in_a_new_daemon("taken", tiepoint.ExistsError, 3)
    assert until(lambda: firing("taken"), "an alert") == {("TiepointSavesFailing", None)}
    assert query('last_over_time(tiepoint_last_commit_age_seconds{run="taken"}[1h]) < 3600')


def test_failures_add_up_across_restarts(fail_in_a_new_daemon):
    for _ in range(3):
        assert not firing("restarted")
        fail_in_a_new_daemon("restarted", tiepoint.ExistsError, 1)
    assert until(lambda: firing("restarted"), "an alert") == {("TiepointSavesFailing", None)}
