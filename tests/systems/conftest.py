import pytest

from bench.testbed import Cluster

pytest.register_assert_rewrite("shared_folder")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster
