"""The kernel's NFS server and two of its clients, each in a guest."""

import uuid

import pytest

from guests import Guest
from remote import Job
from shared_folder import MOUNT, Client, SharedFolderTests, check_a_lease

SERVER = """
echo '_rpc:*:101:65534::/:' >>/etc/passwd
echo '/srv 10.0.0.0/24(rw,sync,no_root_squash,no_subtree_check,fsid=0)' >/etc/exports
mkdir -p /var/lib/nfs/v4recovery /run/rpcbind
touch /var/lib/nfs/etab
modprobe nfsd
mount -t nfsd nfsd /proc/fs/nfsd
echo 10 >/proc/fs/nfsd/nfsv4gracetime
# A lock waits for this one too, even over NFS 4.
echo 10 >/proc/sys/fs/nfs/nlm_grace_period
rpcbind
exportfs -ra
rpc.mountd
rpc.nfsd 8
"""
VERSIONS = {"4.2": ("h1:/", "vers=4.2"), "3": ("h1:/srv", "vers=3,nolock,mountproto=tcp")}


def mount(client, version, at, *options):
    source, chosen = VERSIONS[version]
    client.host.run("mkdir", "-p", at)
    client.host.run("mount.nfs", source, at, "-o", ",".join([chosen, *options]))


@pytest.fixture(scope="module")
def guests(cluster):
    Guest(cluster, disk="/srv").run("sh", "-ec", SERVER)
    return [Client(Guest(cluster)), Client(Guest(cluster))]


@pytest.mark.parametrize("version", VERSIONS, scope="class")
class TestNfs(SharedFolderTests):
    @pytest.fixture(scope="class")
    @staticmethod
    def clients(guests, version):
        for client in guests:
            mount(client, version, MOUNT)
        return guests

    def test_a_second_mount_of_the_host_that_trusts_its_caches_sees_all(
        self, clients, version, run
    ):
        second = f"/mnt/{uuid.uuid4().hex}"
        mount(clients[0], version, second, "nosharecache,local_lock=all,nocto,actimeo=3600")
        saver, reader = clients[0].job(run.replace(MOUNT, second)), Job([clients[0].start])
        check_a_lease(saver, reader, run)
        assert saver("load('b')") == 0
        reader.join(run)("save('b', 1, overwrite=True)")
        assert saver("load('b')") == 1
        reader("save('c', 2)")
        assert saver("load('latest')") == 2
