"""What another user of the host can do through a server, which may do all that its owner can."""

import contextlib
import os
import socket
import subprocess

import pytest

import tiepoint
from ranks import command
from runs import calling, names, save, state, value_of

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")

STRANGER, NOBODY = 54321, 65534


@contextlib.contextmanager
def daemon_at(root, *options, listen="127.0.0.1", launcher=()):
    words = [*launcher, "tiepointd", f"--root={root}", f"--listen={listen}:0", *options]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def become_a_stranger(scratch):
    # This imports what is needed, which may lie in root's home folder.
    save(scratch, "a")
    value_of(tiepoint.open(scratch))
    os.setgroups([])
    os.setgid(STRANGER)
    os.setuid(STRANGER)


def try_everything(target, scratch):
    become_a_stranger(scratch)

    def delete():
        with tiepoint.Checkpointer(target, timeout=60) as ckpt:
            ckpt.delete("a")

    for deed in (
        lambda: names(target),
        lambda: value_of(tiepoint.open(target), "a"),
        lambda: tiepoint.open(target).verify("a"),
        lambda: save(target, "b"),
        delete,
    ):
        try:
            deed()
            print("admitted")
        except tiepoint.AccessError as error:
            print(error)


def outcomes(target, tmp_path, **options):
    words = calling(try_everything, target, tmp_path / "scratch")
    lines = command(*words, **options).stdout.splitlines()
    assert len(lines) == 5, lines
    return lines


@pytest.mark.parametrize("listen", ["127.0.0.1", "127.0.0.7", "localhost"])
def test_a_daemon_without_a_token_admits_only_its_own_user(tmp_path, listen):
    (root := tmp_path / "private").mkdir(mode=0o700)
    with daemon_at(root, listen=listen) as address:
        target = f"grpc://{address}/run"
        save(target, "a", value=7)
        for line in outcomes(target, tmp_path):
            assert all(word in line for word in ("own user", f"uid {STRANGER}", "TIEPOINT_TOKEN"))
        assert (names(target), value_of(tiepoint.open(target))) == (["a"], 7)


@pytest.mark.parametrize("means", ["token", "insecure"])
def test_a_token_or_insecure_admits_another_user(tmp_path, means):
    (tmp_path / "token").write_text("secret")
    option = f"--token-file={tmp_path}/token" if means == "token" else "--insecure"
    token = {"TIEPOINT_TOKEN": "secret"} if means == "token" else {}
    save(tmp_path / "root/run", "a")
    with daemon_at(tmp_path / "root", option) as address:
        found = outcomes(f"grpc://{address}/run", tmp_path, env=os.environ | token)
    assert found == ["admitted"] * 5


def test_a_user_whom_the_daemons_namespace_cannot_name_is_not_taken_for_nobody(tmp_path):
    save(tmp_path / "root/run", "a")
    as_nobody = ["unshare", f"--map-user={NOBODY}", f"--map-group={NOBODY}"]
    with daemon_at(tmp_path / "root", launcher=as_nobody) as address:
        assert all("namespace" in line for line in outcomes(f"grpc://{address}/run", tmp_path))


def test_a_daemon_in_a_user_namespace_knows_its_own_user(tmp_path):
    with daemon_at(tmp_path / "root", launcher=["unshare", "--map-user=1000"]) as address:
        save(target := f"grpc://{address}/run", "a")
        assert all("own user" in line for line in outcomes(target, tmp_path))


def test_a_writer_without_a_token_admits_only_its_own_user(tmp_path):
    with (
        daemon_at(tmp_path / "root", "--insecure", "--coordinate-only") as address,
        daemon_at(tmp_path / "root", f"--writer-of={address}"),
    ):
        save(target := f"grpc://{address}/run", "a")
        assert "own user" in outcomes(target, tmp_path)[3]
        assert "b" not in names(target)


def join_as_rank_one(folder, address, scratch):
    become_a_stranger(scratch)
    with pytest.raises(tiepoint.AccessError, match="own user"):
        tiepoint.Checkpointer(folder, rank=1, world_size=2, coordinator=address, timeout=60)


def be_rank_one(folder, address):
    with tiepoint.Checkpointer(folder, rank=1, world_size=2, coordinator=address) as ckpt:
        ckpt.save("b", state(1))


def test_rank_zero_without_a_token_admits_only_its_own_user(folder, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    save(folder, "a")
    job = {"rank": 0, "world_size": 2, "coordinator": address, "timeout": 60}
    with tiepoint.Checkpointer(folder, **job) as ckpt:
        command(*calling(join_as_rank_one, folder, address, tmp_path / "scratch"))
        with subprocess.Popen(calling(be_rank_one, folder, address)):
            ckpt.save("b", state(1))
    assert names(folder) == ["a", "b"]
