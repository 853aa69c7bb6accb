"""A Kubernetes cluster: the control plane on a host, and one node in a guest."""

import hashlib
import io
import json
import os
import sys
import tarfile
from pathlib import Path

from bench.testbed import until
from guests import ROOT, Guest

SERVICES, PODS = "10.214.0.0/24", "10.215.0.0/24"

CONTAINERD = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "pause:test"
disable_apparmor = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni"}}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "/run/container.json"
"""


class Kubernetes:
    """Calling it runs kubectl. The default namespace admits only "restricted" pods."""

    def __init__(self, cluster):
        self.cluster, self.folder, self.host = cluster, cluster.folder, cluster.add_host()
        address, key = self.host.address, self.folder / "key"
        self.host.run("openssl", "genrsa", "-out", key)
        access = {
            "server": f"https://{address}:6443",
            "certificate-authority": f"{self.folder}/apiserver.crt",
        }
        self.config = self._write(
            "kubeconfig",
            {
                "clusters": [{"name": "c", "cluster": access}],
                "users": [{"name": "u", "user": {"token": "admin"}}],
                "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
                "current-context": "c",
            },
        )
        self._start(self.host, "etcd --data-dir=/run/etcd --unsafe-no-fsync")
        self._start(
            self.host,
            f"""kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir={self.folder}
            --advertise-address={address} --service-cluster-ip-range={SERVICES}
            --token-auth-file={self._write("tokens", "admin,admin,1,system:masters")}
            --service-account-key-file={key} --service-account-signing-key-file={key}
            --service-account-issuer=test --kubelet-preferred-address-types=InternalIP""",
        )
        until(lambda: self("get", "--raw=/readyz", check=False) == "ok", "the API server")
        options = f"--kubeconfig={self.config} --leader-elect=false --secure-port=0"
        self._start(self.host, f"kube-scheduler {options}")
        self._start(self.host, f"kube-controller-manager {options} --node-monitor-grace-period=1h")
        until(lambda: self.items("serviceaccounts"), "the controllers")
        self("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")

    def __call__(self, *words, **options):
        """A warning is an error."""
        kubectl = ["kubectl", f"--kubeconfig={self.config}", "--cache-dir=/run/kubectl"]
        return self.host.run(*kubectl, "--warnings-as-errors", *words, **options)

    def items(self, *words):
        return json.loads(self("get", "--output=json", *words))["items"]

    def add_node(self, images):
        """`images` has the settings of each by its name, such as its User and its Entrypoint.

        They are all but empty. In their place, the runtime gives every container this machine's
        /usr, the checkout, this Python and the cluster's folder, so that no pod needs a hostPath.
        """
        node = Guest(self.cluster, megabytes=4096, disk="/var/lib")
        node.run(
            "sh",
            "-ec",
            """mount -t cgroup2 cgroup /sys/fs/cgroup
            mount --make-rshared /
            modprobe -a overlay bridge veth br_netfilter nf_conntrack
            echo 1 >/proc/sys/net/ipv4/ip_forward
            tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id
            touch /etc/resolv.conf
            mkdir /run/bin
            for end in '' -save -restore; do
                ln -s /usr/sbin/xtables-legacy-multi /run/bin/iptables$end
            done""",
        )
        self._start_runtime(node, {"pause": {"Cmd": ["/busybox", "sleep", "inf"]}, **images})
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "clusterDNS": [self.host.address],
            "clusterDomain": "cluster.local",
            "localStorageCapacityIsolation": False,
            "runtimeRequestTimeout": "10m",
        }
        env = os.environ | {"PATH": f"/run/bin:{os.environ['PATH']}"}
        # Gathering statistics would take much of the emulated processor.
        kubelet = f"kubelet --config={self._write('kubelet', settings)} --housekeeping-interval=1h"
        for command in (kubelet, "kube-proxy --conntrack-max-per-core=0"):
            self._start(node, f"{command} --kubeconfig={self.config}", env=env)
        zone = f". {{\nkubernetes cluster.local {{\nnoendpoints\nkubeconfig {self.config} c\n}}\n}}"
        self._start(self.host, f"coredns -conf {self._write('Corefile', zone)}")
        for network in (SERVICES, PODS):
            self.host.run("ip", "route", "add", network, "via", node.address)
        wait = ["wait", f"node/{node.name}", "--timeout=10m"]
        for state in ("create", "condition=Ready"):
            self(*wait, f"--for={state}", timeout=700)
        return node

    def _start_runtime(self, node, images):
        addresses = {"type": "host-local", "subnet": PODS, "routes": [{"dst": "0.0.0.0/0"}]}
        bridge = {"type": "bridge", "isGateway": True, "ipam": addresses}
        self._write("cni/pods.conf", {"cniVersion": "0.4.0", "name": "pods", **bridge})
        container = json.loads(self.host.run("ctr", "oci", "spec"))
        del container["process"]["rlimits"]
        container["mounts"] += [
            {"destination": str(path), "source": str(path), "options": ["rbind"], "type": "bind"}
            for path in ("/usr", ROOT, sys.prefix, self.folder)
        ]
        node.run("tee", "/run/container.json", input=json.dumps(container))
        settings = self._write("containerd.toml", CONTAINERD.format(folder=self.folder))
        self._start(node, f"containerd --config={settings}")
        (self.folder / "images.tar").write_bytes(archive_of(images))
        ctr = ["ctr", "--namespace=k8s.io", "--connect-timeout=5m"]
        until(lambda: node.run("ls", "/run/containerd/containerd.sock", check=False), "containerd")
        node.run(*ctr, "images", "import", self.folder / "images.tar", timeout=600)

    def _write(self, name, contents):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(contents if isinstance(contents, str) else json.dumps(contents))
        return path

    @staticmethod
    def _start(host, command, **options):
        host.service(command.split()[0], *command.split(), **options)


def tar_of(files):
    """A value is a file's bytes, a link's target, or None for a folder that is open to all."""
    with tarfile.open(fileobj=(result := io.BytesIO()), mode="w") as archive:
        for name, contents in files.items():
            entry = tarfile.TarInfo(name)
            if contents is None:
                entry.type, entry.mode = tarfile.DIRTYPE, 0o1777
            elif isinstance(contents, str):
                entry.type, entry.linkname = tarfile.SYMTYPE, contents
            else:
                entry.size, entry.mode = len(contents), 0o755
            archive.addfile(entry, io.BytesIO(contents) if entry.size else None)
    return result.getvalue()


def archive_of(images):
    """In the format of `docker save`, each with the tag "test"."""
    links = {name: f"usr/{name}" for name in ("bin", "lib", "lib64")}
    layer = tar_of({"busybox": Path("/usr/bin/busybox").read_bytes(), "tmp": None, **links})
    layers = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
    files = {
        name: {"architecture": "amd64", "os": "linux", "rootfs": layers, "config": config}
        for name, config in images.items()
    }
    files["manifest.json"] = [
        {"Config": name, "RepoTags": [f"{name}:test"], "Layers": ["layer"]} for name in images
    ]
    return tar_of({"layer": layer} | {name: json.dumps(it).encode() for name, it in files.items()})
