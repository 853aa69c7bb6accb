"""deploy/kubernetes on a real control plane and kubelet.

The daemons' manifests are as shipped but for the image's tag, the requests and the number of
writers. `submit` says what differs in training.yaml. The node advertises GPUs that it lacks.
"""

import json
import os
import re
import shutil
import subprocess
import time

import pytest

from bench.testbed import until
from guests import ROOT
from kubernetes import Kubernetes
from training_log import SCRIPT, Training

DEPLOY = ROOT / "deploy"
PATIENCE = 3600

# A volume on the node's own disk serves as the one that many nodes would share.
VOLUME = """
apiVersion: v1
kind: PersistentVolume
metadata: {name: disk}
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Ti}
  local: {path: /var/lib/checkpoints}
  nodeAffinity:
    required:
      nodeSelectorTerms: [matchExpressions: [{key: kubernetes.io/hostname, operator: Exists}]]
"""


def edited(text, changes):
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    return text


@pytest.fixture(scope="module")
def kubectl(cluster):
    cluster.folder.chmod(0o755)
    return Kubernetes(cluster)


@pytest.fixture(scope="module")
def manifests(cluster):
    folder = shutil.copytree(DEPLOY / "kubernetes", cluster.folder / "manifests")
    for name in ("token", "read-only-token"):
        subprocess.run(f"openssl rand -hex 16 > {name}", shell=True, cwd=folder, check=True)
    requests = {'cpu: "2", memory: 1Gi': "cpu: 100m, memory: 100Mi"}
    for name, changes in {
        "coordinator.yaml": requests,
        "writers.yaml": requests | {"replicas: 4": "replicas: 1"},
        "kustomization.yaml": {"newTag: latest": "newTag: test"},
        "keeper-patch.yaml": {"image: tiepoint": "image: tiepoint:test"},
    }.items():
        (folder / name).write_text(edited((folder / name).read_text(), changes))
    return folder


@pytest.fixture(scope="module")
def daemons(kubectl, manifests):
    """Starts the node, and the kustomization on it."""
    variables = {name: os.environ[name] for name in ("PATH", "PYTHONPATH")}
    common = {"Env": [f"{name}={value}" for name, value in variables.items()]}
    recipe = dict(re.findall(r"^(\w+) (.*)", (DEPLOY / "Containerfile").read_text(), re.MULTILINE))
    ours = {"User": recipe["USER"], "Entrypoint": json.loads(recipe["ENTRYPOINT"])}
    node = kubectl.add_node({"tiepoint": common | ours, "your-trainer": common})
    node.run("mkdir", "/var/lib/checkpoints")
    gpus = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "8"}}})
    kubectl("patch", "node", node.name, "--subresource=status", f"--patch={gpus}")
    until(lambda: "nvidia.com/gpu" in kubectl.items("nodes")[0]["status"]["allocatable"], "GPUs")
    kubectl("apply", "-f-", input=VOLUME)
    kubectl("apply", "-k", manifests)
    kubectl("rollout", "status", "deployment", timeout=PATIENCE)


def training_yaml(kubectl, manifests, has_sidecar):
    if not has_sidecar:
        return (manifests / "training.yaml").read_text()
    files = [f"-f{manifests}/training.yaml", f"--patch-file={manifests}/keeper-patch.yaml"]
    return kubectl("patch", "--local", *files, "-oyaml")


class Job:
    def __init__(self, kubectl, manifests):
        self.kubectl, self.manifests = kubectl, manifests

    def submit(self, run, *command, memory="3Gi", has_sidecar=False):
        """Changes the image, the run's name, the memory and the command that is wrapped."""
        changes = {"your-trainer": "your-trainer:test", "my-run": run, "256Gi": memory}
        text = edited(training_yaml(self.kubectl, self.manifests, has_sidecar), changes)
        job = json.loads(self.kubectl("create", "--dry-run=client", "-ojson", "-f-", input=text))
        job["spec"]["template"]["spec"]["containers"][0]["args"] = list(map(str, command))
        self.kubectl("apply", "-f-", input=json.dumps(job))

    def pods(self):
        """Oldest first."""
        return self.kubectl.items("pods", "-ljob-name", "--sort-by=.metadata.creationTimestamp")

    def newest(self):
        return until(self.pods, "a pod")[-1]["metadata"]["name"]

    def log(self):
        return self.kubectl("logs", self.newest(), "--container=trainer", check=False)

    def outcome(self):
        """How it has ended, and how many failures it has counted."""

        def ended():
            time.sleep(2)
            status = self.kubectl.items("jobs")[0]["status"]
            ends = {it["type"] for it in status.get("conditions", [])} & {"Complete", "Failed"}
            return ends and (*ends, status.get("failed", 0))

        return until(ended, "the job's end", PATIENCE)

    def delete(self):
        self.kubectl("delete", "job/training", "--cascade=foreground", timeout=PATIENCE)


@pytest.fixture
def job(kubectl, manifests, daemons):
    yield (job := Job(kubectl, manifests))
    print(job.log())
    job.delete()


def test_the_manifests_are_of_the_restricted_level(kubectl, manifests):
    try_out = ["apply", "--dry-run=server"]
    assert kubectl(*try_out, "-k", manifests).count("server dry run") == 5
    for has_sidecar in (False, True):
        text = training_yaml(kubectl, manifests, has_sidecar)
        kubectl(*try_out, "-f-", input=text)
        with pytest.raises(AssertionError, match="would violate PodSecurity"):
            kubectl(*try_out, "-f-", input=edited(text, {"RuntimeDefault": "Unconfined"}))


def test_training_goes_through_a_deleted_pod_and_a_killed_rank(cluster, kubectl, manifests, job):
    torchrun = ["torchrun", "--standalone", "--nproc-per-node=2"]

    def submit(name, last=None):
        training = Training(cluster.folder / name, last)
        training.folder.chmod(0o777)
        (training.folder / "steps").chmod(0o666)
        job.submit(name, *torchrun, SCRIPT, "$(TIEPOINT_TARGET)", training.folder)
        return training

    def weights(training):
        [service] = kubectl.items("services", "--field-selector=metadata.name=tiepoint")
        last = f"grpc://{service['spec']['clusterIP']}:7461/{training.folder.name}/last"
        env = os.environ | {"TIEPOINT_TOKEN": (manifests / "read-only-token").read_text()}
        kubectl.host.run("tiepoint", "cp", last, training.run, env=env)
        return training.weights()

    # The guest would take minutes to compile what the job imports.
    warm_up = Training(cluster.folder / "warm-up", 1).arguments
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    kubectl.host.run(*torchrun, *warm_up, env=env, timeout=PATIENCE)
    training = submit("broken")

    training.await_launch(1, PATIENCE)
    kubectl("delete", "pod", first := job.newest(), "--wait=false")

    def is_replaced():
        live = [pod for pod in job.pods() if pod["status"]["phase"] != "Failed"]
        assert len(live) <= 1
        return live and live[0]["metadata"]["name"] != first

    until(is_replaced, "the next pod", PATIENCE)
    training.await_launch(2, PATIENCE)
    kubectl("exec", job.newest(), "--", "sh", "-c", f"kill -9 {training.pid(1)}")
    training.await_launch(3, PATIENCE)
    training.end_soon()
    # Only the kill has counted.
    assert job.outcome() == ("Complete", 1)
    assert training.repeats() in ([0, 0], [0, 1])

    # In a pod too, since the emulated processor and the real one may differ in the last bit.
    job.delete()
    unbroken = submit("unbroken", training.last)
    assert job.outcome() == ("Complete", 0)
    assert weights(training) == weights(unbroken)


# Its first launch ends in the given way, after a save and a snapshot.
DOOMED = """
import os, signal, time, tiepoint
target = os.environ["TIEPOINT_TARGET"]
with tiepoint.Checkpointer(target, stop_on=[signal.SIGTERM], rescue=True) as ckpt:
    if latest := ckpt.latest():
        print("resumed from", latest.name)
    else:
        ckpt.save("the-save", {}, step=1)
        ckpt.snapshot("the-snapshot", {}, step=2)
        print("in a step", flush=True)
        %s
"""


@pytest.mark.parametrize(("has_sidecar", "kept"), [(False, "the-save"), (True, "the-snapshot")])
def test_only_a_sidecar_outlives_the_oom_killer(job, has_sidecar, kept):
    script = DOOMED % "b'x' * (1 << 30)"
    job.submit(kept, "python", "-c", script, memory="300Mi", has_sidecar=has_sidecar)
    assert job.outcome() == ("Complete", 1)
    [trainer] = job.pods()[0]["status"]["containerStatuses"]
    assert trainer["state"]["terminated"]["reason"] == "OOMKilled"
    assert f"resumed from {kept}" in job.log()


def test_a_step_that_outlasts_the_grace_period_is_rescued(kubectl, job):
    job.submit("stuck", "python", "-c", DOOMED % "time.sleep(3600)")
    until(lambda: "in a step" in job.log(), "the step", PATIENCE)
    kubectl("delete", "pod", job.newest(), "--wait=false")
    assert job.outcome() == ("Complete", 0)
    assert "resumed from the-snapshot" in job.log()


def test_an_eviction_does_not_count_however_the_pod_ends(cluster, kubectl, job):
    done = cluster.folder / "evicted"
    job.submit("unused", "sh", "-c", f"test -e {done} || {{ echo up; exec sleep inf; }}")
    until(lambda: "up" in job.log(), "the pod", PATIENCE)
    done.touch()
    kubectl(
        "drain",
        "--selector=kubernetes.io/hostname",
        "--pod-selector=job-name",
        "--delete-emptydir-data",
    )
    kubectl("uncordon", "--selector=kubernetes.io/hostname")
    assert job.outcome() == ("Complete", 0)


def test_a_command_that_cannot_start_is_not_tried_again(job):
    job.submit("unused", "no-such-program")
    assert job.outcome() == ("Failed", 1)
    assert "cannot start" in job.log()
