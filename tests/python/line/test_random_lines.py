"""The short form of `./dev test line`."""

import sys
from pathlib import Path

from ranks import command

PROGRAM = Path(__file__).with_name("random_lines.py")


def test_random_sequences_on_a_folder_agree_with_the_naive_run(tmp_path):
    played = command(sys.executable, PROGRAM, tmp_path, 80).stdout
    assert all(f"'{step}'" in played for step in ("kill", "rescue", "rollback", "refused", "copy"))


def test_random_sequences_through_a_daemon_agree_with_the_naive_run(daemon):
    assert (
        "'rescue'" in command(sys.executable, PROGRAM, f"grpc://{daemon.address}", 24, 101).stdout
    )
