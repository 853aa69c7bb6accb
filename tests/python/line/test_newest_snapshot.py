"""However a job ends, its newest snapshot is committed, unless it is needless or void."""

import contextlib
import os
import signal
import sys
import textwrap

import numpy as np
import pytest
import torch

import tiepoint
from ending import resumed, resumed_value, run, script, sidecar
from manual import PAGES, blocks
from ranks import command, on_threads
from runs import names, save


def test_a_load_into_the_same_state_voids_the_snapshot(target):
    run(target, "ckpt.save(**at(1)); ckpt.snapshot(**at(9)); ckpt.load('step-1', {'w': w}); die()")
    assert resumed(target) == ["step-1"]


@pytest.mark.parametrize("into", ["", ", {'w': np.zeros(999)}", ", extra={}"])
def test_a_load_into_something_else_does_not(folder, into):
    run(folder, f"ckpt.save(**at(1)); ckpt.snapshot(**at(9)); ckpt.load('step-1'{into}); die()")
    assert resumed(folder) == ["step-1", "step-9*"]


def test_a_load_that_converts_into_the_same_module_voids_it_too(folder):
    model = torch.nn.Linear(2, 2)
    with tiepoint.Checkpointer(folder, rescue=True) as ckpt:
        ckpt.save("half", {name: one.half() for name, one in model.state_dict().items()})
        ckpt.snapshot("later", model)
        ckpt.load("half", model, cast=True)
    assert names(folder) == ["half"]


def test_an_equal_name_and_step_prove_nothing(folder):
    run(folder, "ckpt.save(**at(30, 1000))")
    run(folder, "ckpt.snapshot(**at(30, 1)); raise KeyError")
    assert resumed_value(folder) == 1


def test_a_save_by_a_job_that_does_not_train_voids_nothing(target):
    other = (
        f"with tiepoint.Checkpointer({str(target)!r}) as other: other.save(**at(1, name='best'))"
    )
    run(target, f"ckpt.snapshot(**at(899))\n{other}\nckpt.snapshot(**at(900)); die()")
    assert resumed(target) == ["best", "step-900*"]


@pytest.mark.parametrize("end", ["ckpt.close()", "sys.exit(1)", "sys.exit()"])
def test_the_steps_since_the_last_save_are_committed_before_the_process_ends(folder, end):
    body = f"""
        for step in range(1, 20):
            (ckpt.save_async if ckpt.should_save(step) else ckpt.snapshot)(**at(step))
        {end}"""
    run(folder, body, "save_every=10")
    assert names(folder) == ["step-10", "step-19"]


@pytest.mark.parametrize("how", ["save", "save_async"])
@pytest.mark.parametrize("less", ["weights alone", "diverged"])
@pytest.mark.filterwarnings("ignore:.*passed over")
def test_only_a_sound_save_of_all_that_it_holds_makes_a_snapshot_needless(folder, how, less):
    later = "at(3)" if less == "weights alone" else "at(3, np.nan, extra={'epoch': 1})"
    body = f"""
        ckpt.save(**at(1)); ckpt.snapshot(**at(2, extra={{'epoch': 1}}))
        for name in "ab": ckpt.{how}(**{later} | dict(name=name)); ckpt.wait()
        die()"""
    run(folder, body)
    assert resumed(folder) == ["step-1", "a", "b", "step-2*"]


@pytest.mark.parametrize(("world_size", "gaps"), [(1, 1), (2, 1), (2, 3)])
@pytest.mark.filterwarnings("ignore::tiepoint.CheckpointWarning")
def test_a_snapshot_that_could_never_be_saved_does_not_cost_the_one_before(
    folder, world_size, gaps
):
    def body(ckpt):
        def share(step, length):
            return {"w": tiepoint.Shard(np.full(length, step), (4 * world_size,), (4 * ckpt.rank,))}

        ckpt.snapshot("good", share(1, 4))
        for step in range(gaps):
            with contextlib.suppress(tiepoint.LayoutError):
                ckpt.snapshot(f"gap-{step}", share(2, 4 if ckpt.rank else 3))
        raise KeyError

    with pytest.raises(KeyError):
        on_threads(folder, world_size, body, rescue=True)
    assert resumed_value(folder) == 1


def test_a_containers_first_process_waits_for_the_rescue(folder):
    """When the first process of a PID namespace ends, the kernel kills the keeper."""
    body = "ckpt.snapshot(**at(1, extra={'large': np.ones(20_000_000)})); raise KeyError"
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    assert "KeyError" in run(folder, body, launcher=container).stderr
    assert names(folder) == ["step-1"]


@pytest.mark.parametrize("verb", ["cp", "import"])
def test_a_copy_or_an_import_into_the_run_leaves_a_slow_rescue_alone(
    folder, tmp_path, monkeypatch, verb
):
    save(tmp_path / "other", "seed")
    source = tmp_path / "other/seed"
    if verb == "import":
        command("tiepoint", "export", source, source := tmp_path / "exported")
    with sidecar(monkeypatch) as keeper:
        run(folder, f"ckpt.snapshot(**at(9)); os.kill({keeper.pid}, signal.SIGSTOP); die()")
        command("tiepoint", "--timeout", 1, verb, source, folder / "seed")
        keeper.send_signal(signal.SIGCONT)
        assert resumed(folder) == ["seed", "step-9*"]


@pytest.mark.parametrize("between", ["true", 'cat /dev/zero >"$0/filler"'], ids=["room", "full"])
def test_a_save_that_finds_no_room_prunes_as_if_rescues_counted(tmp_path, between):
    """The disk has room for three checkpoints, and the rescue takes the third."""
    run = tmp_path / "run"
    jobs = [
        "ckpt.save(**big(1)); ckpt.save(**big(2)); ckpt.snapshot(**big(3)); raise KeyError",
        "ckpt.save(**big(4)); ckpt.save(**big(5)); print([one.name for one in ckpt.list()])",
    ]
    big = "big = lambda n: at(n, extra={'large': np.ones(1_100_000 if n == 1 else 1_000_000)})\n"
    shell = 'mount -t tmpfs -o size=28m none "$0" && ! "$1" -c "$2" && (eval "$4"; "$1" -c "$3")'
    scripts = [script(run, big + job, "keep_last=2") for job in jobs]
    mounting = ["unshare", "--map-root-user", "--mount", "sh", "-c", shell]
    assert (
        "['step-4', 'step-5']"
        in command(*mounting, tmp_path, sys.executable, *scripts, between).stdout
    )


LOOPS = [
    pytest.param(block, id=f"{page.name}-{number}")
    for page in PAGES
    for number, block in enumerate(blocks(page))
    if "should_save(" in block
]

# A model that counts its steps, and what the loop takes for granted.
READERS_OWN = """
import os, sys, types, numpy as np
model = {"w": np.zeros(1)}
optimizer = None
scheduler = np.zeros(1)
opened = types.SimpleNamespace(from_pretrained=lambda path: None)
sys.modules["transformers"] = types.SimpleNamespace(AutoModelForCausalLM=opened)
def train_one_step():
    model["w"] += 1
    print(int(model["w"][0]), flush=True)
    if model["w"][0] == int(sys.argv[2]):
        os.kill(os.getpid(), int(sys.argv[1]))
"""


@pytest.mark.parametrize("loop", LOOPS)
def test_each_loop_in_the_manual_survives_a_notice_a_kill_and_a_start_after_its_end(tmp_path, loop):
    def start(number=0, at=0):
        program = READERS_OWN + textwrap.dedent(loop)
        result = command(sys.executable, "-c", program, int(number), at, cwd=tmp_path, check=False)
        assert result.returncode == (-number if number == signal.SIGKILL else 0), result.stderr
        return list(map(int, result.stdout.split()))

    noticed = start(signal.SIGTERM, 7)
    killed = start(signal.SIGKILL, 13)
    rest = start()
    assert noticed + killed == list(range(1, 14)) and rest[0] == 13
    assert start() == []
    (run,) = (tmp_path / name for name in os.listdir(tmp_path))
    reader = tiepoint.open(run)
    for info in reader.list():
        assert reader.load(info).model["w"][0] == info.step
    assert reader.latest().step == rest[-1]
    assert not (run / "final").exists() or reader.load("final").info.step == rest[-1]
