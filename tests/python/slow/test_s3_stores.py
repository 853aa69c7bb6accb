"""The package and the command on stores that differ from MinIO, as s3_proxy plays them."""

import concurrent.futures
import contextlib
import hashlib
import http.server
import json
import os
import select
import socket
import ssl
import sys
import threading
import uuid

import pytest

from ranks import command
from s3_proxy import STORES, Proxy

PRELUDE = """
import sys, urllib.request, warnings
sys.modules.update(torch=None, mpi4py=None)
import json, os, numpy as np, pytest, tiepoint

run = os.environ["TIEPOINT_TEST_S3"] + "/" + sys.argv[1]
weights = np.arange(3_000_000, dtype=np.float32)

def switch(**switches):
    url = os.environ["AWS_ENDPOINT_URL"] + "/proxy/switches"
    urllib.request.urlopen(urllib.request.Request(url, json.dumps(switches).encode(), method="PUT"))
"""


def job(proxy, text, **options):
    """Runs the text in a process of its own, as the SDK reads its settings only once."""
    options.setdefault("env", proxy.environment())
    return command(sys.executable, "-c", PRELUDE + text, uuid.uuid4().hex, **options)


def listing(environment):
    run = f"{environment['TIEPOINT_TEST_S3']}/{uuid.uuid4().hex}"
    return command("tiepoint", "ls", run, env=environment, check=False, timeout=60)


def reaches(proxy, environment):
    """Whether the command's requests get through the proxy to MinIO."""
    before = proxy.counts["ListObjects"]
    return "cannot" not in listing(environment).stderr and proxy.counts["ListObjects"] > before


@pytest.mark.parametrize("store", STORES)
def test_each_store_takes_saves_loads_and_pruning(store):
    text = """
warnings.simplefilter("error")
with tiepoint.Checkpointer(run, keep_last=1) as ckpt:
    for name in "ab":
        ckpt.save(name, {"w": weights})
    assert np.array_equal(ckpt.load().model["w"], weights)
assert [info.name for info in tiepoint.open(run).list()] == ["b"]
"""
    with Proxy(STORES[store], write_interval=1 if store in ("r2", "google") else 0) as proxy:
        job(proxy, text)


def test_saves_and_loads_outlast_a_minute_of_throttling():
    text = """
import threading
with tiepoint.Checkpointer(run, timeout=200) as ckpt:
    ckpt.save("a", {{"w": weights}})
    switch(throttle={status}, throttled={operations})
    relief = threading.Timer(62, switch, kwargs={{"throttle": 0}})
    relief.daemon = True
    relief.start()
    if {saves}:
        ckpt.save("b", {{"w": weights}})
    assert np.array_equal(ckpt.load().model["w"], weights)
"""

    def run(case):
        status, saves, operations = case
        with Proxy() as proxy:
            job(proxy, text.format(status=status, saves=saves, operations=operations))

    cases = [(status, saves, []) for status in (503, 429) for saves in (True, False)]
    cases += [(503, True, ["UploadPart"]), (429, True, ["CompleteMultipartUpload"])]
    with concurrent.futures.ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(run, cases))


@pytest.mark.parametrize("status", [503, 429])
def test_throttling_beyond_the_timeout_fails_cleanly(status):
    text = f"""
with tiepoint.Checkpointer(run) as ckpt:
    ckpt.save("a", {{"w": weights}})
    switch(throttle={status}, throttled=["UploadPart"])
    with pytest.raises(tiepoint.Error, match="reduce your request rate"):
        ckpt.save("b", {{"w": weights}}, timeout=2)
    switch(throttled=[])
    with pytest.raises(tiepoint.Error, match="reduce your request rate|{status}"):
        ckpt.load(timeout=2)
    switch(throttle=0)
    assert ckpt.latest().name == "a"
    ckpt.save("b", {{"w": weights}})
    assert np.array_equal(ckpt.load("b").model["w"], weights)
"""
    with Proxy() as proxy:
        # It would be ended here if the calls waited for the Checkpointer's own timeout.
        job(proxy, text, timeout=55)


@pytest.mark.parametrize(
    ("switches", "fault"),
    [
        ({"ignored": ("if-match", "if-none-match")}, "ignores If-None-Match"),
        ({"read_only": True}, "read-only"),
    ],
)
def test_an_unfit_store_is_warned_of_at_the_start_and_refused_at_a_save(switches, fault):
    text = f"""
with pytest.warns(tiepoint.CheckpointWarning, match={fault!r}):
    ckpt = tiepoint.Checkpointer(run)
with ckpt:
    with pytest.raises(tiepoint.StorageError, match={fault!r}):
        ckpt.save("a", {{"w": weights}})
    assert ckpt.latest() is None
"""
    with Proxy(**switches) as proxy:
        job(proxy, text)


def test_an_endpoint_that_has_never_answered_is_not_waited_for():
    with Proxy() as proxy, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        text = "tiepoint.Checkpointer(run, timeout=600)"
        result = job(proxy, text, env=proxy.environment() | endpoint, check=False, timeout=55)
    assert "StorageError" in result.stderr and "connect" in result.stderr


@pytest.mark.parametrize(
    ("variables", "profile"), [({"AWS_MAX_ATTEMPTS": "2"}, ""), ({}, "max_attempts = 2")]
)
def test_max_attempts_limits_the_tries(variables, profile):
    with Proxy(throttle=503) as proxy:
        assert "tried 2 times" in listing(proxy.environment(profile) | variables).stderr


@pytest.mark.parametrize(
    ("addressing", "profile"),
    [
        ("path", ""),
        ("path", "endpoint_url = {url}"),
        ("path", "services = own\n[services own]\ns3 =\n  endpoint_url = {url}"),
        ("path", "endpoint_url = {url}\ns3 =\n  addressing_style = auto"),
        ("virtual", "s3 =\n  addressing_style = virtual"),
        (
            "virtual",
            "s3 =\n  max_queue_size = 9\n  addressing_style = virtual\nendpoint_url = {url}",
        ),
    ],
)
def test_the_bucket_is_addressed_as_the_aws_command_would(addressing, profile):
    with Proxy(addressing=addressing) as proxy:
        assert reaches(proxy, proxy.environment(profile.format(url=proxy.url)))


@contextlib.contextmanager
def serving(handler, tls=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.seen = []
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class Tunnel(http.server.BaseHTTPRequestHandler):
    """A company's proxy. Whatever is asked of it, it connects to the server's `onward_port`."""

    def do_CONNECT(self):
        self.server.seen.append(self.headers["Proxy-Authorization"])
        self.send_response(200)
        self.end_headers()
        with socket.create_connection(("127.0.0.1", self.server.onward_port)) as onward:
            other = {onward: self.connection, self.connection: onward}
            with contextlib.suppress(ConnectionError):
                while ready := select.select(list(other), [], [], 30)[0]:
                    if not (data := ready[0].recv(1 << 16)):
                        break
                    other[ready[0]].sendall(data)


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    """The file of a certificate for our servers on loopback, and a context that serves it."""
    folder = tmp_path_factory.mktemp("tls")
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    names = "subjectAltName=IP:127.0.0.1,DNS:portal.sso.localhost"
    words = "req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=test -addext"
    command("openssl", *words.split(), names, "-keyout", key, "-out", certificate)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return str(certificate), context


@pytest.mark.parametrize("name", ["https_proxy", "HTTPS_PROXY"])
def test_https_goes_through_the_proxy_unless_no_proxy_names_the_host(authority, name):
    with Proxy(tls=authority[1]) as proxy, serving(Tunnel) as tunnel:
        tunnel.onward_port = proxy.port
        environment = proxy.environment() | {"AWS_CA_BUNDLE": authority[0]}
        environment[name] = f"http://me:p%40ss@127.0.0.1:{tunnel.server_port}/"
        for hosts in ("*", "a.invalid, 127.0.0.1", f"127.0.0.1:{proxy.port}"):
            assert reaches(proxy, environment | {"NO_PROXY": hosts}) and not tunnel.seen
        assert reaches(proxy, environment | {"no_proxy": "a.invalid"})
        assert set(tunnel.seen) == {"Basic bWU6cEBzcw=="}


@pytest.mark.parametrize("name", ["http_proxy", "HTTP_PROXY"])
def test_http_goes_through_its_own_proxy(name):
    with Proxy() as endpoint, Proxy() as proxy:
        assert reaches(proxy, endpoint.environment() | {name: proxy.url})
        assert reaches(endpoint, endpoint.environment() | {"https_proxy": proxy.url})


def test_the_profile_can_name_the_certificate_authority(authority):
    with Proxy(tls=authority[1]) as proxy:
        once = {"AWS_MAX_ATTEMPTS": "1"}
        assert "certificate" in listing(proxy.environment() | once).stderr
        assert reaches(proxy, proxy.environment(f"ca_bundle = {authority[0]}"))


class SignOn(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        credentials = {
            "accessKeyId": os.environ["AWS_ACCESS_KEY_ID"],
            "secretAccessKey": os.environ["AWS_SECRET_ACCESS_KEY"],
            "sessionToken": "session",
            "expiration": 4_000_000_000_000,
        }
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"roleCredentials": credentials}).encode())


def test_single_sign_on_trusts_the_same_authorities(authority, tmp_path):
    start = "https://start.invalid"
    cache = tmp_path / ".aws" / "sso" / "cache"
    cache.mkdir(parents=True)
    token = {"accessToken": "token", "expiresAt": "2100-01-01T00:00:00Z"}
    (cache / f"{hashlib.sha1(start.encode()).hexdigest()}.json").write_text(json.dumps(token))
    with Proxy() as proxy, serving(SignOn, authority[1]) as portal:
        # The SDK asks https://portal.sso.REGION.amazonaws.com, which this region puts on loopback.
        environment = proxy.environment(
            f"sso_start_url = {start}\nsso_region = localhost:{portal.server_port}/\n"
            "sso_account_id = 1\nsso_role_name = role"
        )
        del environment["AWS_ACCESS_KEY_ID"], environment["AWS_SECRET_ACCESS_KEY"]
        # The SDK looks for the cache beside this file.
        environment["AWS_SHARED_CREDENTIALS_FILE"] = str(tmp_path / ".aws" / "credentials")
        assert reaches(proxy, environment | {"HOME": str(tmp_path), "AWS_CA_BUNDLE": authority[0]})
