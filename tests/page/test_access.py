import http.client
import json
import socket
import subprocess
from urllib.parse import urlsplit

import numpy as np
import pytest

import tiepoint

PATHS = ["", "app.js", "api/runs", "api/run?run=run", "api/checkpoint?run=run&checkpoint=a"]


@pytest.fixture
def url(serve, tmp_path):
    for run in ("served/run", "secret"):
        with tiepoint.Checkpointer(tmp_path / run) as ckpt:
            ckpt.save("a", {"w": np.ones(3)})
    return urlsplit(serve(tmp_path / "served"))


def ask(url, path, method="GET", **headers):
    connection = http.client.HTTPConnection(url.hostname, url.port, timeout=20)
    connection.request(method, path, headers=headers)
    with connection.getresponse() as response:
        return response.status, response.read(), response.headers


def test_it_listens_on_loopback_behind_a_new_token(url, serve, tmp_path):
    assert (url.hostname, len(url.path)) == ("127.0.0.1", 34)
    assert urlsplit(serve(tmp_path)).path != url.path
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", url.port))


@pytest.mark.parametrize("path", PATHS)
def test_a_request_needs_the_token_and_this_hosts_name(url, path):
    status, _, headers = ask(url, url.path + path)
    assert status == 200
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert ask(url, url.path + path, Host="localhost:9999")[0] == 200
    for start in ("/", "//", f"/{'0' * 32}/", url.path[:-2] + "/", url.path[:-1] + "0/"):
        assert ask(url, start + path)[0] == 401
    for host in ("example.org", f"example.org:{url.port}", "127.0.0.1.example.org", ""):
        assert ask(url, url.path + path, Host=host)[0] == 403


def test_no_name_leads_out_of_the_target(url, tmp_path):
    for run in ("../secret", "run/../../secret", str(tmp_path / "secret"), ""):
        status, body, _ = ask(url, f"{url.path}api/run?run={run}")
        assert (status, "cannot name a run" in json.loads(body)["error"]) == (400, True)
    assert ask(url, f"{url.path}api/checkpoint?run=run&checkpoint=../../secret/a")[0] == 404
    assert ask(url, f"{url.path}api/verify?run=run&checkpoint=../../secret/a", "POST")[0] == 400
    assert ask(url, f"{url.path}../../etc/passwd")[0] == 404


def test_looking_changes_nothing(url, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    for path in PATHS:
        ask(url, url.path + path)
        assert ask(url, url.path + path, "DELETE")[0] >= 400
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_it_refuses_a_taken_port_and_a_mistyped_folder(url, tmp_path):
    for words, message in [
        ([tmp_path, f"--listen={url.netloc}"], "the port is taken"),
        ([tmp_path / "absent"], "there is no folder"),
    ]:
        result = subprocess.run(
            ["tiepoint", "ui", *words], capture_output=True, text=True, timeout=20
        )
        assert (result.returncode, message in result.stderr) == (1, True)
