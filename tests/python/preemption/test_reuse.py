"""A save or snapshot reuses the description of the one before, and never one that is stale.

The oracle is a save that is made to describe everything anew. Both must write the same files.
"""

import concurrent.futures
import contextlib
import gc
import itertools
import json
import random
import warnings
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.multiprocessing.reductions import StorageWeakRef

import tiepoint
from checks import assert_same, weights
from models import Tied, tiny, tokens, train
from parallel import build
from ranks import in_processes
from tiepoint._adapters.torch.stages import Stage
from tiepoint._save import gather, reuse

_OF_ONE_COMMIT = ("manifest_checksum", "id", "sequence", "time", "name")


@contextlib.contextmanager
def descriptions():
    """Counts the module trees that are described inside."""
    with mock.patch.object(Stage, "__init__", autospec=True, side_effect=Stage.__init__) as calls:
        yield calls


def files_of(info):
    paths = [path for path in Path(info.path).rglob("*") if path.is_file()]
    files = {str(path.relative_to(info.path)): path.read_bytes() for path in paths}
    manifest = json.loads(files.pop("tiepoint.json"))
    return files, {key: value for key, value in manifest.items() if key not in _OF_ONE_COMMIT}


def assert_as_if_described_anew(ckpt, info, **given):
    def add_part(_, *arguments):
        return gather.add_part(*arguments)

    # C++ remembers its cuts for each thread.
    with (
        mock.patch.object(reuse.KeptParts, "add_part", add_part),
        concurrent.futures.ThreadPoolExecutor(1) as thread,
    ):
        anew = thread.submit(ckpt.save, f"{info.name}-anew", **given).result()
    assert files_of(info) == files_of(anew)


class Job:
    def __init__(self, ckpt, model, optimizer=None, seed=0):
        self.ckpt, self.model = ckpt, model
        self.optimizer = optimizer or torch.optim.AdamW(model.parameters())
        self.random, self.numbers, self.options = random.Random(seed), itertools.count(), {}
        self.step()

    def step(self):
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                parameter.grad = torch.ones_like(parameter) if parameter.requires_grad else None
        self.optimizer.step()
        self.optimizer.zero_grad()

    def check(self, *, overlap=False, waits=False):
        """Returns whether the description was reused."""
        self.name = f"n{next(self.numbers)}"
        extra = {"name": self.name, "own": tiepoint.PerRank(torch.rand(3)), "t": torch.ones(2, 3).T}
        given = {"model": self.model, "optimizer": self.optimizer, "extra": extra, **self.options}
        with descriptions() as calls:
            if waits:
                quick = self.ckpt.save(self.name, **given)
            else:
                quick = self.ckpt.save_async(self.name, **given, overlap=overlap).result()
        assert_as_if_described_anew(self.ckpt, quick, **given)
        return calls.call_count == 0

    def layer(self):
        """One that is not tied."""
        layers = [(n, m) for n, m in self.model.named_modules() if isinstance(m, nn.Linear)]
        return self.random.choice([module for name, module in layers if "head" not in name])

    def state(self):
        return self.random.choice([state for state in self.optimizer.state.values() if state])

    def new_name(self):
        return f"new{next(self.numbers)}"

    def stored_name(self):
        return self.random.choice([n for n in self.model.state_dict() if "norm" in n])


# Changes that the description must not outlast.


def replace_parameter(job):
    layer = job.layer()
    old, layer.weight = layer.weight, nn.Parameter(torch.rand_like(layer.weight))
    for group in job.optimizer.param_groups:
        group["params"] = [layer.weight if p is old else p for p in group["params"]]
    job.optimizer.state.pop(old, None)


def swap_data(job):
    weight = job.layer().weight
    weight.data = torch.rand_like(weight)


def set_storage(job):
    with torch.no_grad():
        weight = job.layer().weight
        weight.set_(torch.rand_like(weight))


def move_storage(job):
    weight = job.layer().weight
    weight.untyped_storage().resize_(weight.untyped_storage().nbytes() + 4096)


def transpose_in_place(job):
    job.model.square.t_()


def view_as_other_dtype(job):
    buffer = job.model.square
    buffer.data = buffer.view(torch.float32 if buffer.dtype == torch.int32 else torch.int32)


def shrink_in_place(job):
    job.model.line.resize_(len(job.model.line) - 1)


def conjugate(job):
    job.model.waves.data = job.model.waves.conj()


def require_grad_of_state(job):
    state = job.state()
    state["step"].requires_grad_(not state["step"].requires_grad)


def cast(job):
    layer = job.layer()
    layer.to(torch.float64 if layer.weight.dtype == torch.float32 else torch.float32)
    for parameter in layer.parameters():
        job.optimizer.state.pop(parameter, None)


def add_parameter(job):
    job.layer().register_parameter(job.new_name(), nn.Parameter(torch.rand(2)))


def add_buffer(job):
    job.layer().register_buffer(job.new_name(), torch.rand(2))


def add_submodule(job):
    job.layer().add_module(job.new_name(), nn.BatchNorm1d(2))


def tie_buffer(job):
    job.model.register_buffer(job.new_name(), job.model.line)


def rename_buffer(job):
    name = next(name for name in job.model._buffers if name.startswith(("spare", "new")))
    job.model._buffers[job.new_name()] = job.model._buffers.pop(name)


def toggle_persistence(job):
    job.model._non_persistent_buffers_set ^= {"waves"}


def raise_version(job):
    job.layer()._version += 1


def add_state(job):
    job.state()[job.new_name()] = torch.rand(3)


def replace_state(job):
    state = job.state()
    state["exp_avg"] = torch.rand_like(state["exp_avg"])


def drop_state(job):
    job.state().clear()


def add_group(job):
    job.model.register_parameter(job.new_name(), parameter := nn.Parameter(torch.rand(2)))
    job.optimizer.add_param_group({"params": [parameter], "lr": 0.5})


def add_empty_group(job):
    job.optimizer.add_param_group({"params": [], "lr": 0.25})


def regroup(job):
    parameter = job.optimizer.param_groups[0]["params"].pop()
    job.optimizer.add_param_group({"params": [parameter], "lr": 0.125})


def rename(job):
    # In place, as are the next two.
    job.options.setdefault("rename", {})[job.stored_name()] = job.new_name()


def declare_tie(job):
    job.options.setdefault("ties", []).append(["twin_b", "twin_a"])


def let_differ(job):
    job.options.setdefault("may_differ", []).append(job.stored_name())


def copy_aliases(job):
    job.options["aliases"] = "auto" if job.options.get("aliases") == "copy" else "copy"


def load(job):
    job.check()
    back = {new: old for old, new in job.options.get("rename", {}).items()}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'twin_b', 'twin_a' are tied")
        job.ckpt.load(job.name, job.model, optimizer=job.optimizer, rename=back or None)


def change_config(job):
    job.model.config.notes.append(job.new_name())


def change_generation_config(job):
    job.model.generation_config.max_length = 30 + next(job.numbers)


def keep_in_float32(job):
    job.model._keep_in_fp32_modules = [job.stored_name()]


def swap_experts(job):
    experts = job.random.choice([p for p in job.model.parameters() if p.ndim > 1])
    experts.data = torch.rand_like(experts)


OF_ANY = [
    *(replace_parameter, swap_data, set_storage, move_storage, transpose_in_place, conjugate),
    *(view_as_other_dtype, shrink_in_place, cast, add_parameter, add_buffer, add_submodule),
    *(tie_buffer, rename_buffer, toggle_persistence, raise_version, add_state, replace_state),
    *(drop_state, add_group, add_empty_group, regroup, rename, declare_tie, let_differ),
    *(copy_aliases, load, require_grad_of_state),
]
OF_PRETRAINED = [change_config, change_generation_config, keep_in_float32, swap_experts]


# Changes that it must outlast.


def schedule(job):
    for group in job.optimizer.param_groups:
        group["lr"], group["betas"] = job.random.random(), (job.random.random(), 0.9)


def add_option(job):
    job.optimizer.param_groups[-1][job.new_name()] = [torch.rand(()), "text"]


def drop_option(job):
    group = job.optimizer.param_groups[-1]
    group.pop(next((key for key in group if key.startswith("new")), None), None)


def write(job):
    job.layer().weight.data.uniform_()


def replace_unsaved_buffer(job):
    job.model.cache = torch.rand(job.random.randrange(9))


HARMLESS = [schedule, add_option, drop_option, write, replace_unsaved_buffer]


def furnished(model):
    """With what the changes work on."""
    buffers = {"square": torch.rand(3, 3), "line": torch.rand(99), "spare": torch.rand(2)}
    buffers |= {"twin_a": torch.ones(2), "twin_b": torch.ones(2)}
    for name, buffer in (buffers | {"waves": torch.rand(2, dtype=torch.complex64)}).items():
        model.register_buffer(name, buffer)
    model.register_buffer("cache", torch.rand(2), persistent=False)
    if hasattr(model, "config"):
        model.config.notes = []
    return model


@pytest.mark.parametrize("change", [*OF_ANY, *OF_PRETRAINED], ids=lambda one: one.__name__)
def test_a_change_is_saved(ckpt, change):
    job = Job(ckpt, furnished(tiny("mixtral") if change in OF_PRETRAINED else Tied()))
    assert not job.check()
    assert job.check(waits=True)
    change(job)
    assert not job.check(waits=True)
    assert job.check()


@pytest.mark.parametrize("overlap", [False, True])
def test_training_does_not_cost_the_description(ckpt, overlap):
    job = Job(ckpt, furnished(tiny("mixtral")))
    job.model.model.norm = checkpoint_wrapper(job.model.model.norm)
    job.optimizer.add_param_group({"params": []})
    job.check(overlap=overlap)
    for change in [Job.step, *HARMLESS]:
        change(job)
        assert job.check(overlap=overlap), change


@pytest.mark.parametrize("seed", range(6))
def test_random_changes_are_saved(ckpt, seed):
    torch.manual_seed(seed)
    job = Job(ckpt, furnished(tiny("mixtral") if seed % 2 else Tied()), seed=seed)
    changes = OF_ANY + (OF_PRETRAINED if seed % 2 else [])
    reused = 0
    for _ in range(25):
        for change in job.random.choices(changes, k=job.random.choice([0, 1, 1, 2])):
            change(job)
        job.random.choice([Job.step, *HARMLESS])(job)
        reused += job.check(**job.random.choice([{}, {"overlap": True}, {"waits": True}]))
    assert reused


class Counting(nn.Module):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}


class Overriding(Counting):
    get_extra_state = nn.Module.get_extra_state

    def state_dict(self, *, destination, prefix, keep_vars):
        destination[f"{prefix}count"] = torch.tensor(self.count)


def _own_code(job, kind):
    def add(state_dict):
        state_dict["count"] = torch.tensor(Counting.count)

    def count_into_buffer(*_):
        job.model.line.fill_(Counting.count)

    if kind == "extra state":
        job.model.counting = Counting()
    elif kind == "override":
        job.model.counting = Overriding()
    elif kind == "patched":
        job.model.up._save_to_state_dict = lambda destination, *_: add(destination)
    elif kind == "hook":
        job.model.up.register_state_dict_post_hook(lambda _, state_dict, *__: add(state_dict))
    elif kind == "pre-hook":
        job.model.up.register_state_dict_pre_hook(count_into_buffer)
    elif kind == "optimizer hook":
        job.optimizer.register_state_dict_post_hook(lambda _, state_dict: add(state_dict))
    elif kind == "number in state":
        job.state()["count"] = 0
    elif kind == "outside":
        job.optimizer.add_param_group({"params": [nn.Parameter(torch.rand(2))]})
    else:
        job.options["rename"] = lambda name: f"{Counting.count}.{name}"


@pytest.mark.parametrize(
    "kind",
    [
        *("extra state", "override", "patched", "hook", "pre-hook", "optimizer hook"),
        *("number in state", "outside", "function"),
    ],
)
def test_what_cannot_be_seen_to_be_unchanged_is_described_each_time(ckpt, monkeypatch, kind):
    job = Job(ckpt, furnished(Tied()))
    job.check()
    _own_code(job, kind)
    for count in (1, 2):
        monkeypatch.setattr(Counting, "count", count)
        schedule(job)
        assert not job.check()


@pytest.mark.filterwarnings("ignore:the model's config ties")
def test_whether_a_broken_tie_still_has_equal_values_is_asked_each_time(ckpt):
    job = Job(ckpt, tiny("llama"))
    job.model.lm_head.weight = nn.Parameter(job.model.lm_head.weight.detach().clone())
    job.check()
    job.model.lm_head.weight.data.add_(1)
    assert not job.check()


def test_each_part_is_reused_by_itself(ckpt):
    job, other = Job(ckpt, Tied()), furnished(Tied(1))
    job.options["parts"] = {"other": (other, Job(ckpt, other).optimizer)}
    job.check()
    assert job.check()
    other.square.t_()
    with descriptions() as calls:
        ckpt.save_async("one", job.model, optimizer=job.optimizer, **job.options)
    assert [call.args[1] for call in calls.call_args_list] == [other]
    assert job.check()


def test_freed_memory_is_refused_and_the_failure_leaves_nothing_behind(ckpt):
    job = Job(ckpt, furnished(Tied()))
    job.check()
    storage = job.model.line.untyped_storage()
    size = storage.nbytes()
    storage.resize_(0)
    for _ in range(2):
        with pytest.raises(tiepoint.LayoutError, match="has been freed"):
            job.check()
    storage.resize_(size)
    job.model.line.fill_(1)
    assert not job.check()
    job.optimizer.param_groups[0]["text"] = "\ud800"
    with pytest.raises(tiepoint.LayoutError, match="Unicode"):
        job.check()
    del job.optimizer.param_groups[0]["text"]
    job.check()


def test_no_memory_is_kept_alive(folder):
    with tiepoint.Checkpointer(folder, rescue=True) as ckpt:
        job = Job(ckpt, furnished(tiny("mixtral")))
        conjugate(job)
        for _ in range(2):
            ckpt.snapshot("a", job.model, optimizer=job.optimizer)
        tensors = [*job.model.state_dict().values(), *job.state().values()]
        storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in tensors]
        owners = [weakref.ref(job.model), weakref.ref(job.optimizer)]
        del job, tensors
        gc.collect()
        assert all(storage.expired() for storage in storages)
        assert not any(owner() for owner in owners)


@pytest.mark.parametrize("overlap", [False, True])
def test_the_last_of_many_snapshots_is_rescued(folder, overlap):
    model = Tied()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
    state = {"model": model, "optimizer": optimizer, "extra": {"scheduler": scheduler}}
    with tiepoint.Checkpointer(folder, rescue=True) as ckpt, descriptions() as calls:
        for step in range(5):
            train(model, optimizer, [step])
            scheduler.step()
            ckpt.snapshot(f"step-{step}", **state, step=step, overlap=overlap)
        expected = weights(model), optimizer.state_dict()["param_groups"]
        train(model, optimizer, [5])
    assert calls.call_count == 1
    optimizer.param_groups[0]["lr"] = 0.0
    tiepoint.Reader(folder).load("step-4", model, optimizer=optimizer)
    assert_same((weights(model), optimizer.state_dict()["param_groups"]), expected)


def test_a_write_during_a_reused_overlapped_copy_is_noticed(ckpt):
    job = Job(ckpt, Tied())
    job.check(overlap=True)
    on_copied = tiepoint._save.overlap.LateCopy.on_copied

    def after_a_write(late):
        with torch.no_grad():
            job.model.up.weight.add_(1)
        return on_copied(late)

    with (
        mock.patch.object(tiepoint._save.overlap.LateCopy, "on_copied", after_a_write),
        pytest.raises(tiepoint.MismatchError, match=r"up\.weight"),
    ):
        job.check(overlap=True)


def _sharded_job(folder):
    with tiepoint.Checkpointer(folder) as ckpt:
        for number, layout in enumerate(["ddp", "zero", "fsdp1", "fsdp2"]):
            model, optimizer, data = build(layout, seed=0)
            train(model, optimizer, [0], data)
            job = Job(ckpt, model, optimizer)
            job.numbers = itertools.count(100 * number)
            job.check()
            train(model, optimizer, [1], data)
            assert job.check() == (layout in ("ddp", "fsdp2")), layout
        with torch.no_grad():
            model(tokens(0))
        model.unshard()
        assert type(model.embed.weight) is nn.Parameter
        assert job.check()
        moment = optimizer.state[model.up.weight]["exp_avg"]
        moment._local_tensor = torch.rand_like(moment._local_tensor)
        assert not job.check()
        model.up.weight._local_tensor.data = torch.rand_like(model.up.weight._local_tensor)
        assert not job.check()
        assert job.check(overlap=True)
        moment._spec = type(moment._spec)(
            moment.device_mesh, (Replicate(),), moment._spec.tensor_meta
        )
        with pytest.raises(tiepoint.LayoutError, match="local shape"):
            job.check()


def test_sharded_models(folder):
    in_processes(2, _sharded_job, folder)


class BareJob:
    """Saves a state_dict without its module."""

    def __init__(self, ckpt, state):
        self.ckpt, self.state, self.options, self.numbers = ckpt, state, {}, itertools.count()

    def check(self):
        """Returns whether the description was reused."""
        with mock.patch.object(gather, "describe", side_effect=gather.describe) as calls:
            info = self.ckpt.save(f"n{next(self.numbers)}", self.state, **self.options)
        assert_as_if_described_anew(self.ckpt, info, model=self.state, **self.options)
        return calls.call_count == 0


def bare_state():
    state = furnished(Tied()).state_dict()
    state["same"] = state["twin_a"]
    state["empty"], state["void"] = torch.empty(0), torch.empty(0)
    return state


def _set_data(name, make):
    return lambda job: setattr(job.state[name], "data", make(job.state))


OF_A_BARE_STATE = {
    "replaced": lambda job: job.state.update(line=torch.rand(99)),
    "swapped data": _set_data("line", lambda _: torch.rand(99)),
    "new key": lambda job: job.state.update(new=torch.rand(2)),
    "removed key": lambda job: job.state.pop("spare"),
    "renamed key": lambda job: job.state.update(other=job.state.pop("void")),
    "reordered": lambda job: job.state.move_to_end("line"),
    "exchanged": lambda job: job.state.update(spare=job.state["line"], line=job.state["spare"]),
    "resized": lambda job: job.state["line"].resize_(98),
    "moved": lambda job: job.state["line"].untyped_storage().resize_(1 << 20),
    "shifted": _set_data("line", lambda state: state["line"][1:]),
    "transposed": lambda job: job.state["square"].t_(),
    "other dtype": _set_data("square", lambda state: state["square"].view(torch.int32)),
    "conjugated": _set_data("waves", lambda state: state["waves"].conj()),
    "tied": lambda job: job.state.update(twin_b=job.state["twin_a"]),
    "tied by data": _set_data("twin_b", lambda state: state["twin_a"]),
    "tied elsewhere": lambda job: job.state.update(same=job.state["twin_b"]),
    "untied": lambda job: job.state.update(same=job.state["same"].clone()),
    "empty ones tied": _set_data("void", lambda state: state["empty"]),
    "version": lambda job: job.state._metadata["up"].update(version=7),
    "declared tie": declare_tie,
    "aliases": copy_aliases,
    "rename": lambda job: job.options.update(rename={"line": "row"}),
    "may differ": lambda job: job.options.update(may_differ=["line"]),
}


@pytest.mark.parametrize("change", OF_A_BARE_STATE)
def test_a_change_to_a_bare_state_dict_is_saved(ckpt, change):
    job = BareJob(ckpt, bare_state())
    assert not job.check()
    job.state["line"].uniform_()
    assert job.check()
    OF_A_BARE_STATE[change](job)
    assert not job.check()
    assert job.check()


def test_a_new_state_dict_of_the_same_memory_is_reused_and_none_is_kept(ckpt):
    model = Tied()
    job = BareJob(ckpt, model.state_dict())
    job.check()
    model.up.weight.data.uniform_()
    job.state = model.state_dict()
    assert job.check()
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in job.state.values()]
    del job, model
    gc.collect()
    assert all(storage.expired() for storage in storages)


@pytest.mark.parametrize("value", [np.ones(2), None, {"count": 1}], ids=type)
def test_a_bare_state_dict_with_other_values_is_described_each_time(ckpt, value):
    job = BareJob(ckpt, bare_state())
    job.state["up._extra_state"] = value
    job.check()
    assert not job.check()


def test_a_bare_state_dict_is_still_checked(ckpt):
    job = BareJob(ckpt, bare_state())
    job.check()
    job.state["line"].ds_id = 1
    with pytest.raises(tiepoint.LayoutError, match="ZeRO-3"):
        job.check()
    del job.state["line"].ds_id
    job.check()
    job.state["line"].untyped_storage().resize_(0)
    with pytest.raises(tiepoint.LayoutError, match="has been freed"):
        job.check()


def _bare_sharded_job(folder):
    mesh, local = init_device_mesh("cpu", (2,)), torch.rand(2, 2)
    with tiepoint.Checkpointer(folder) as ckpt:
        job = BareJob(ckpt, {"whole": torch.ones(3)})
        for axis in (0, 1):
            job.state["cut"] = DTensor.from_local(local, mesh, [Shard(axis)], run_check=False)
            assert not job.check()
            local.uniform_()
            assert job.check()
        job.state["cut"]._local_tensor = torch.rand(2, 2)
        assert not job.check()
        job.state["cut"]._spec.placements = (Replicate(),)
        with pytest.raises(tiepoint.LayoutError, match="local shape"):
            job.check()


def test_a_bare_state_dict_of_dtensors(folder):
    in_processes(2, _bare_sharded_job, folder)
