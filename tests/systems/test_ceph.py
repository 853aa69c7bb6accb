"""CephFS through ceph-fuse, and Ceph's S3 gateway."""

import pytest

from bench.ceph_server import GATEWAY_PORT, CephServer
from gateways import KEY, SECRET, Gateway
from shared_folder import MOUNT, Client, SharedFolderTests


@pytest.fixture(scope="module")
def server(cluster):
    cluster.join_switch()
    return CephServer(cluster)


class TestCephFs(SharedFolderTests):
    @pytest.fixture(scope="class")
    @staticmethod
    def clients(server):
        return [Client(host) for host in server.start_file_system(clients=2, at=MOUNT)]


class TestGateway:
    @pytest.fixture(scope="class")
    @staticmethod
    def gateway(server):
        server.start_gateway(KEY, SECRET)
        return Gateway(server.host, GATEWAY_PORT)

    def test_the_storage(self, gateway):
        gateway.gtest("store/store_test", "*StorageTest.*/2")

    # Ceph answers the completion of an aborted upload with a 500, so each frozen saver would try
    # again until its timeout.
    @pytest.mark.parametrize("selection", ["S3Test.*:S3ServiceTest.*:-*Frozen*", "*S3FaultTest.*"])
    def test_the_commit(self, gateway, selection):
        gateway.gtest("tests/s3/s3_test", selection)

    def test_the_package(self, gateway):
        gateway.pytest("tests/python/slow/test_s3.py")
