"""Runs the tests of `./dev test s3` on another store."""

import os
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.testbed import until
from s3_proxy.messages import Request, sign

ROOT = Path(__file__).parents[2]
KEY, SECRET, BUCKET = "tiepoint", "tiepoint-secret", "checkpoints"
# Each spends much of its time waiting for the store.
SHARDS = 4


class Gateway:
    """An S3 server on a host, which takes KEY and SECRET. `variables` lead to its one bucket."""

    def __init__(self, host, port):
        self.host, self.url = host, f"http://{host.address}:{port}"
        self.variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("AWS_") and not name.lower().endswith("_proxy")
        } | {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "TIEPOINT_TEST_S3": f"s3://{BUCKET}",
        }
        until(self._make_bucket, "the gateway")

    def gtest(self, program, selection):
        command = ROOT / "bazel-bin" / program, "--gtest_brief=1", f"--gtest_filter={selection}"

        def run_shard(index):
            return self._run(*command, GTEST_TOTAL_SHARDS=str(SHARDS), GTEST_SHARD_INDEX=str(index))

        with ThreadPoolExecutor(SHARDS) as threads:
            outputs = list(threads.map(run_shard, range(SHARDS)))
        assert any("[  PASSED  ] 0 tests" not in output for output in outputs)

    def pytest(self, *arguments):
        self._run(sys.executable, "-m", "pytest", "-q", *arguments)

    def _run(self, *command, **variables):
        return self.host.run(*command, env=self.variables | variables, timeout=3600)

    def _make_bucket(self):
        request = Request("PUT", f"/{BUCKET}", headers={"host": self.url.removeprefix("http://")})
        sign(request, KEY, SECRET)
        put = urllib.request.Request(self.url + request.path, None, request.headers, method="PUT")
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(put, timeout=30):
                return True
        except OSError:
            return False
