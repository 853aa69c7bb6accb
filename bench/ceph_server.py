"""A real Ceph on one host of a testbed, for the benchmarks and the tests."""

from __future__ import annotations

import json
import os
import uuid

from bench.testbed import Cluster, Node, until

GATEWAY_PORT = 7480
_SETTINGS = """[global]
fsid = {fsid}
mon host = v2:{address}:3300
ms mon client mode = crc
auth cluster required = none
auth service required = none
auth client required = none
run dir = /run
log file = {folder}/$name.log
mon cluster log file = /dev/null
crash dir = /run
mon data = /run/mon
osd data = /run/osd
mds data = /run/mds
rgw data = /run/rgw
osd objectstore = memstore
memstore device bytes = 4000000000
osd pool default size = 1
osd pool default pg num = 4
osd pool default pgp num = 4
osd pool default pg autoscale mode = off
osd crush chooseleaf type = 0
# Otherwise the end of each answer waits 40 ms for an acknowledgement.
rgw frontends = beast port={port} tcp_nodelay=1
client die on failed dentry invalidate = false
"""


class CephServer:
    """A new host with a monitor, and one disk in memory. It sets CEPH_CONF for this process."""

    def __init__(self, cluster: Cluster) -> None:
        host, fsid, disk = cluster.add_host(), uuid.uuid4(), uuid.uuid4()
        self.host = host
        settings = cluster.folder / "ceph.conf"
        settings.write_text(
            _SETTINGS.format(
                fsid=fsid, address=host.address, folder=cluster.folder, port=GATEWAY_PORT
            )
        )
        os.environ["CEPH_CONF"] = str(settings)
        host.run("mkdir", "/run/osd")
        monitor = f"--addv a [v2:{host.address}:3300] --fsid {fsid}"
        host.run(*f"monmaptool --create {monitor} /run/monmap".split())
        host.run("ceph-mon", "--mkfs", "-i", "a", "--monmap", "/run/monmap")
        host.service("mon", "ceph-mon", "-f", "-i", "a")
        self._tell(f"osd new {disk}")
        host.run("ceph-osd", "-i", 0, "--mkfs", "--osd-uuid", disk)
        host.service("osd", "ceph-osd", "-f", "-i", 0)

    def start_file_system(self, clients: int, at: str) -> list[Node]:
        """Returns new hosts, each of which has mounted it with a ceph-fuse of its own."""
        for words in ("osd pool create data", "osd pool create names", "fs new shared names data"):
            self._tell(words)
        self.host.service("mds", "ceph-mds", "-f", "-i", "a")
        until(lambda: "up:active" in self._tell("mds stat"), "the metadata server")
        hosts = [self.host.cluster.add_host() for _ in range(clients)]
        for host in hosts:
            host.mount("ceph-fuse", "-f", at, at=at)
        return hosts

    def start_gateway(self, key: str, secret: str) -> None:
        """It soon serves S3 on GATEWAY_PORT."""
        user = f"--uid tiepoint --display-name tiepoint --access-key {key} --secret {secret}"
        self.host.run("radosgw-admin", "user", "create", *user.split())
        self.host.service("rgw", "radosgw", "-f", "-n", "client.rgw")

    def stored_bytes(self) -> int:
        """Ceph learns of a change within a few seconds."""
        return int(json.loads(self._tell("daemon osd.0 perf dump"))["osd"]["stat_bytes_used"])

    def _tell(self, words: str) -> str:
        # Its modules are those of Debian's Python.
        return self.host.run("/usr/bin/python3", "-E", "/usr/bin/ceph", *words.split())
