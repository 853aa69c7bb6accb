"""A module's hooks and overrides, beside torch.save and load_state_dict."""

import concurrent.futures
import copy
import itertools
import os

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import awkward
import random_modules
import tiepoint
from checks import assert_same, weights
from ranks import command, in_processes, on_threads
from resuming import assert_computes_alike, batch, load_stock, train
from tiepoint._adapters.torch import unread

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*:FutureWarning")


def seeded(make, seed):
    torch.manual_seed(seed)
    return make()


def hooked(hook, width=4):
    def make():
        model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 4))
        model.register_load_state_dict_pre_hook(lambda module, state, *_: hook(module, state))
        return model

    return make


def swap(_, state):
    state["0.weight"], state["1.weight"] = state["1.weight"], state["0.weight"]


def blend(module, state):
    state["0.weight"] = (state["0.weight"] + module[0].weight.detach()) / 2


def adopt(module, state):
    module[0].weight = nn.Parameter(state["0.weight"])
    module[1].weight.data = state["1.weight"]


def remember(module, state):
    bias = state["1.bias"]
    module.register_forward_hook(lambda *given: given[-1] + bias)


def through_numpy(_, state):
    state["0.bias"].numpy()[:] += 1


def in_a_thread(_, state):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        state["0.bias"] = pool.submit(torch.neg, state["0.bias"]).result()


def under_vmap(_, state):
    state["0.weight"] = torch.vmap(lambda row: row / row.norm())(state["0.weight"])


PRE_HOOKS = {
    "works in a thread": in_a_thread,
    "works under vmap": under_vmap,
    "swaps two": swap,
    "transposes": lambda _, state: state.update({"0.weight": state["0.weight"].T}),
    "changes in place": lambda _, state: state["0.weight"].mul_(2) is None or None,
    "keeps its own": lambda module, state: state.update({"1.bias": module[1].bias}),
    "blends with its own": blend,
    "adopts the tensors": adopt,
    "keeps one for later": remember,
    "writes through NumPy": through_numpy,
}


class Stretching(nn.Linear):
    """It takes the weights of a narrower layer."""

    def _load_from_state_dict(self, state, prefix, *others):
        weight = state[prefix + "weight"]
        state[prefix + "weight"] = weight.repeat(1, self.in_features // weight.shape[1])
        super()._load_from_state_dict(state, prefix, *others)


class Versioned(nn.Linear):
    """Its second version keeps the bias negated."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *others):
        if metadata.get("version", 1) < 2:
            state[prefix + "bias"] = -state[prefix + "bias"]
        super()._load_from_state_dict(state, prefix, metadata, *others)


class Overriding(nn.Linear):
    def load_state_dict(self, state):
        super().load_state_dict({key.removeprefix("0."): 2 * t for key, t in state.items()})


class Transposing(nn.Linear):
    def state_dict(self, **options):
        return {key: tensor.t() for key, tensor in super().state_dict(**options).items()}

    def load_state_dict(self, state, strict=True):
        return super().load_state_dict({key: t.t().clone() for key, t in state.items()}, strict)


class Scaled(nn.Linear):
    """Its state_dict has a scale only once that is set."""

    def __init__(self, scale=None):
        super().__init__(4, 4)
        self.scale = scale

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + "scale": self.scale} if self.scale else {})

    def _load_from_state_dict(self, state, prefix, *others):
        self.scale = state.pop(prefix + "scale", None)
        super()._load_from_state_dict(state, prefix, *others)


class Clearing(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.history = torch.rand(2)

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history.zero_().add_(state)


def without_its_weight():
    model = nn.Linear(4, 4)
    model.register_state_dict_post_hook(lambda _, state, *rest: state.__delitem__("weight"))
    return model


def forgiving():
    def forgive(module, keys):
        module.bias.data.mul_(2)
        keys.missing_keys.remove("bias")
        keys.unexpected_keys.clear()

    model = nn.Linear(4, 4)
    model.register_load_state_dict_post_hook(forgive)
    return model


def fusing():
    def fuse(module, keys):
        keys.unexpected_keys.clear()
        nn.utils.remove_weight_norm(module)

    model = nn.utils.weight_norm(nn.Linear(4, 4, bias=False))
    model.register_load_state_dict_post_hook(fuse)
    return model


def with_spare_buffer():
    model = nn.Linear(4, 4, bias=False)
    model.register_buffer("spare", torch.ones(2))
    return model


def without_a_count():
    def as_of_old(_, state, prefix, metadata):
        del state["num_batches_tracked"], metadata["version"]

    model = nn.BatchNorm1d(4)
    model.register_state_dict_post_hook(as_of_old)
    return model


def compiled(make):
    return lambda: torch.compile(make(), backend="eager")


# What saves, and what loads.
CASES = {
    "a cache": (awkward.Cached, awkward.Cached),
    "a split parameter": (awkward.Fused, awkward.Fused),
    "old names of weight_norm": (awkward.OldNormed, awkward.Normed),
    "spectral_norm": (lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),) * 2,
    "no count of batches": (without_a_count, lambda: nn.BatchNorm1d(4)),
    "another shape": (lambda: nn.Linear(2, 4), lambda: Stretching(4, 4)),
    "the same version": (lambda: Versioned(4, 4),) * 2,
    "an older version": (lambda: nn.Linear(4, 4), lambda: Versioned(4, 4)),
    "an override": (lambda: nn.Sequential(nn.Linear(4, 4)), lambda: Overriding(4, 4)),
    "extra state that is cleared first": (Clearing, Clearing),
    "forgiven names": (with_spare_buffer, forgiving),
} | {f"a hook that {what}": (hooked(hook),) * 2 for what, hook in PRE_HOOKS.items()}


@pytest.mark.parametrize("case", CASES)
def test_a_module_loads_as_through_load_state_dict(ckpt, case):
    old, new = CASES[case]
    saved, control, fresh = seeded(old, 0), seeded(new, 1), seeded(new, 1)
    load_stock([saved], [control])
    ckpt.save("a", saved)
    loaded = ckpt.load("a", fresh)
    assert (loaded.missing, loaded.unexpected) == ([], [])
    assert_same(weights(fresh), weights(control))
    assert_same({name: loaded.model[name] for name in weights(fresh)}, weights(control))
    assert_computes_alike(fresh, control)


@pytest.mark.parametrize("hook", [*PRE_HOOKS.values()][1:], ids=[*PRE_HOOKS][1:])
def test_a_hook_works_on_tensors_that_are_too_large_to_be_read_ahead(ckpt, hook, monkeypatch):
    monkeypatch.setattr(unread, "_SMALL_BYTES", 0)
    monkeypatch.setattr(unread, "_CACHED_BYTES", 0)
    saved, control, fresh = (seeded(hooked(hook), seed) for seed in (0, 1, 1))
    load_stock([saved], [control])
    ckpt.save("a", saved)
    ckpt.load("a", fresh)
    assert_computes_alike(fresh, control)


def in_torchscript(_, state):
    unit = torch.jit.CompilationUnit("def negated(t):\n    return -t\n")
    state["0.bias"] = unit.negated(state["0.bias"])


@pytest.mark.parametrize("hook", [in_a_thread, in_torchscript])
def test_a_large_tensor_that_is_used_unseen_is_an_error_whose_advice_works(ckpt, hook):
    def on_a_clone(module, state):
        state["0.bias"] = state["0.bias"].clone()
        hook(module, state)

    saved, control, fresh = (seeded(hooked(hook, 20000), seed) for seed in (0, 1, 2))
    load_stock([saved], [control])
    ckpt.save("a", saved)
    with pytest.raises(RuntimeError, match="another thread, TorchScript"):
        ckpt.load("a", fresh)
    fresh.load_state_dict(ckpt.load("a").model)
    assert_same(weights(fresh), weights(control))
    ckpt.load("a", fresh := hooked(on_a_clone, 20000)())
    assert_same(weights(fresh), weights(control))


@pytest.mark.parametrize("strict", [True, False])
def test_a_post_hook_that_forgives_runs_once_and_after_the_load(ckpt, strict):
    saved, control, fresh = nn.utils.weight_norm(with_spare_buffer()), fusing(), fusing()
    load_stock([saved], [control])
    ckpt.save("a", saved)
    assert ckpt.load("a", fresh, strict=strict).unexpected == []
    assert_same(weights(fresh), weights(control))


def test_what_a_post_hook_does_not_forgive_is_refused(ckpt):
    ckpt.save("a", nn.utils.weight_norm(with_spare_buffer()))
    with pytest.raises(tiepoint.LayoutError, match="lacks '1.weight'.*partly loaded"):
        ckpt.load("a", nn.Sequential(fusing(), nn.Linear(4, 4)), rename=lambda key: f"0.{key}")


@pytest.mark.parametrize("is_hooked", [False, True])
def test_extra_state_may_be_of_another_kind_when_it_is_fresh(ckpt, is_hooked):
    kinds = [None, {"a": torch.ones(2)}, torch.ones(3), torch.ones(3).half(), torch.arange(3)]
    for saved, now in itertools.permutations(kinds, 2):
        ckpt.save("a", awkward.WithExtraState(saved), overwrite=True)
        fresh = awkward.WithExtraState(copy.deepcopy(now))
        if is_hooked:
            fresh.register_load_state_dict_pre_hook(lambda *_: None)
        ckpt.load("a", fresh)
        assert_same(fresh.state, saved)


def test_each_rank_gets_extra_state_of_its_own_shape(folder):
    def body(ckpt):
        ckpt.save(
            "a",
            awkward.WithExtraState({"bank": torch.ones(2 + ckpt.rank % 2)}),
            may_differ=["weight", "bias"],
        )
        ckpt.load("a", fresh := awkward.WithExtraState(None))
        return len(fresh.state["bank"])

    assert on_threads(folder, 3, body) == [2, 3, 2]


def test_entries_that_a_fresh_state_dict_lacks_are_loaded(ckpt):
    ckpt.save("scaled", Scaled(2.5))
    ckpt.load("scaled", fresh := Scaled())
    assert fresh.scale == 2.5
    ckpt.save("whole", saved := nn.Linear(4, 4))
    ckpt.load("whole", fresh := without_its_weight())
    assert_computes_alike(fresh, saved)


def test_both_overrides_count_with_or_without_a_wrapper(ckpt):
    ckpt.save("a", nn.DataParallel(saved := Transposing(4, 4)))
    for fresh in (Transposing(4, 4), compiled(lambda: Transposing(4, 4))()):
        ckpt.load("a", fresh)
        assert_same(fresh.weight, saved.weight)


def splitting_with_gradients():
    def split(_, state, *rest):
        state["gate"], state["up"] = state.pop("both").chunk(2)

    model = awkward.Fused()
    model._state_dict_hooks.clear()
    model.register_state_dict_post_hook(split)
    return model


@pytest.mark.parametrize("make", [awkward.Fused, splitting_with_gradients, hooked(swap)])
def test_hooks_fill_a_model_on_the_meta_device(ckpt, make):
    load_stock([saved := make()], [control := make()])
    ckpt.save("a", saved)
    with torch.device("meta"):
        fresh = make()
    ckpt.load("a", fresh)
    assert_computes_alike(fresh, control)


def test_what_a_hook_drops_or_misnames_is_reported(ckpt):
    def misname(_, state):
        state["0.wrong"] = state.pop("0.bias")

    ckpt.save("a", hooked(misname)())
    with pytest.raises(tiepoint.LayoutError, match="lacks '0.bias' and has '0.wrong'"):
        ckpt.load("a", hooked(misname)())
    dropping = hooked(lambda _, state: state.__delitem__("1.bias"))()
    assert ckpt.load("a", dropping, strict=False).missing == ["1.bias"]


def test_versions_follow_a_renaming_and_come_with_a_whole_model(ckpt):
    ckpt.save("old", nn.Linear(4, 4))
    ckpt.save("new", Versioned(4, 4))
    for name, sign in [("old", -1), ("new", 1)]:
        state = ckpt.load(name).model
        ckpt.load(name, fresh := nn.Sequential(Versioned(4, 4)), rename=lambda key: f"0.{key}")
        assert_same(fresh[0].bias, sign * state["bias"])
        (saved := Versioned(4, 4)).load_state_dict(state)
        assert_same(saved.bias, sign * state["bias"])


def test_a_lazy_module_loads_with_its_optimizer(ckpt):
    saved, fresh = [(m := nn.LazyLinear(4), torch.optim.Adam(m.parameters())) for _ in range(2)]
    train(*saved, range(2))
    ckpt.save("a", saved[0], optimizer=saved[1])
    ckpt.load("a", fresh[0], optimizer=fresh[1])
    assert_same(train(*fresh, range(2, 4)), train(*saved, range(2, 4)))


def test_an_override_is_called_inside_a_wrapper_and_a_hook_once(ckpt):
    ckpt.save("a", saved := nn.Linear(4, 4))
    fresh, calls = Overriding(4, 4), []
    fresh.register_load_state_dict_pre_hook(lambda *_: calls.append("before"))
    fresh.register_load_state_dict_post_hook(lambda *_: calls.append("after"))
    ckpt.load("a", compiled(lambda: fresh)())
    assert_same(fresh.weight, 2 * saved.weight)
    assert calls == ["before", "after"]


def test_a_bare_state_dict_keeps_its_versions_and_is_no_training_state(ckpt):
    saved = Versioned(4, 4)
    for name, state in [("whole", saved.state_dict()), ("copied", weights(saved))]:
        ckpt.save(name, state)
        ckpt.load(name, fresh := Versioned(4, 4))
        assert_same(weights(fresh), weights(saved))
    ckpt.save("old", (saved := nn.Linear(4, 4)).state_dict())
    ckpt.load("old", fresh)
    assert_same(fresh.bias, -saved.bias)
    assert ckpt.latest(with_state=True) is None


def test_an_imported_pickle_keeps_its_versions(tmp_path, folder):
    torch.save({"model": (saved := nn.Linear(4, 4)).state_dict(), "epoch": 1}, tmp_path / "old.pt")
    tiepoint.import_torch(tmp_path / "old.pt", folder / "a")
    tiepoint.open(folder).load("a", fresh := Versioned(4, 4))
    assert_same(fresh.bias, -saved.bias)


def test_each_rank_gets_its_own_buffer_and_extra_state_through_a_hook(folder):
    def make(value):
        model = nn.Sequential(nn.BatchNorm1d(4), random_modules.Counting(as_tensor=False))
        model[0].running_mean += value
        model[1].recent[0] = value
        model.register_load_state_dict_pre_hook(lambda *_: None)
        return model

    def body(ckpt):
        ckpt.save("a", make(ckpt.rank))
        ckpt.load("a", fresh := make(9))
        return fresh[0].running_mean[0].item(), fresh[1].recent[0]

    assert on_threads(folder, 2, body) == [(0, 0), (1, 1)]
    with pytest.raises(tiepoint.LayoutError, match="'1._extra_state' differs between the 2 ranks"):
        tiepoint.open(folder).load("a", make(9))
    assert tiepoint.open(folder).load("a", make(9), strict=False).missing == ["1._extra_state"]


def test_an_imported_file_with_the_old_names_of_weight_norm_loads(tmp_path, folder):
    saved, fresh = awkward.OldNormed(), awkward.Normed()
    save_file(weights(saved), tmp_path / "old.safetensors")
    command("tiepoint", "import", tmp_path / "old.safetensors", folder / "a")
    tiepoint.open(folder).load("a", fresh)
    assert_computes_alike(fresh, saved)


@pytest.mark.parametrize("old, new", [(awkward.Fused,) * 2, (awkward.OldNormed, awkward.Normed)])
def test_the_optimizer_follows_what_a_hook_renames(ckpt, old, new):
    saved, control, fresh = [
        (m := make(), torch.optim.Adam(m.parameters())) for make in (old, new, new)
    ]
    train(*saved, range(2))
    load_stock(saved, control)
    ckpt.save("a", saved[0], optimizer=saved[1])
    ckpt.load("a", fresh[0], optimizer=fresh[1])
    assert_same(train(*fresh, range(2, 4)), train(*control, range(2, 4)))


def test_what_the_hooks_leave_over_is_refused_by_name(ckpt):
    state = weights(awkward.OldNormed())
    ckpt.save("spare", state | {"linear.spare": torch.ones(1)})
    ckpt.save("short", {name: t for name, t in state.items() if name != "linear.bias"})
    ckpt.save("wide", state | {"linear.weight_v": torch.ones(4, 5)})
    for name, cause in [
        ("spare", "has 'linear.spare'"),
        ("short", "lacks 'linear.bias'"),
        ("wide", "size mismatch"),
    ]:
        with pytest.raises(tiepoint.LayoutError, match=cause):
            ckpt.load(name, awkward.Normed())
    assert ckpt.load("spare", awkward.Normed(), strict=False).unexpected == ["linear.spare"]
    assert ckpt.load("short", awkward.Normed(), strict=False).missing == ["linear.bias"]


def test_a_layer_that_is_missing_is_refused_although_it_has_a_hook(ckpt):
    ckpt.save("a", nn.Sequential(nn.Linear(4, 4)))
    for layer in (nn.BatchNorm1d(4), awkward.Fused()):
        with pytest.raises(tiepoint.LayoutError, match="lacks.*'1\\."):
            ckpt.load("a", nn.Sequential(nn.Linear(4, 4), layer))


def test_a_refusal_that_no_hook_can_lift_changes_nothing(ckpt):
    def make(*more):
        return nn.Sequential(awkward.Cached(), awkward.Fused(), *more)

    ckpt.save("a", make())
    expected = weights(fresh := make(nn.Linear(4, 4)))
    with pytest.raises(tiepoint.LayoutError, match="lacks.*'2.weight'"):
        ckpt.load("a", fresh)
    assert_same(weights(fresh), expected)


def test_damage_that_a_hook_reads_is_a_corruption(ckpt):
    make = hooked(lambda *_: None)
    with open(os.path.join(ckpt.save("a", make()).path, "model.safetensors"), "r+b") as file:
        file.seek(-3, os.SEEK_END)
        file.write(b"bad")
    with pytest.raises(tiepoint.CorruptionError):
        ckpt.load("a", make())


def test_a_stage_does_not_show_its_hooks_the_names_of_other_stages(ckpt, folder):
    ckpt.save("a", whole := nn.ModuleDict({name: nn.Linear(2, 2) for name in "ab"}))

    def load(ckpt):
        name, seen = "ab"[ckpt.rank], []
        stage = nn.ModuleDict({name: nn.Linear(2, 2)})
        stage.register_load_state_dict_pre_hook(lambda _, state, *rest: seen.extend(state))
        ckpt.load("a", stage)
        assert_same(weights(stage[name]), weights(whole[name]))
        assert seen == [f"{name}.weight", f"{name}.bias"]

    on_threads(folder, 2, load)


def spread(model, layout):
    if layout == "fsdp1":
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))


def load_sharded(folder):
    with tiepoint.Checkpointer(folder) as ckpt:
        for layout, old, new in [
            ("fsdp1", awkward.Cached, awkward.Cached),
            ("fsdp2", awkward.Cached, awkward.Cached),
            ("fsdp2", awkward.OldNormed, awkward.Normed),
            ("fsdp2", hooked(swap), hooked(swap)),
            ("fsdp2", hooked(blend), hooked(blend)),
        ]:
            saved, control = seeded(old, 0), seeded(new, 1)
            load_stock([saved], [control])
            ckpt.save("a", saved, overwrite=True)
            ckpt.load("a", fresh := spread(seeded(new, 1), layout))
            assert_same(fresh(batch(0)).detach(), control(batch(0)).detach(), f"{layout} {new}")


def test_hooks_run_on_sharded_modules(folder):
    in_processes(2, load_sharded, folder)


def growth_in_a_load(folder, kind):
    def make():
        if kind == "split":
            return nn.Sequential(*(awkward.Fused(1024) for _ in range(32)))
        model = nn.Sequential(*(nn.Linear(2048, 1024) for _ in range(32)))
        model.register_load_state_dict_pre_hook(lambda *_: None)
        return model

    def status(field):
        with open("/proc/self/status") as file:
            return next(int(line.split()[1]) << 10 for line in file if line.startswith(field))

    saved, fresh = make(), make()
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.save("a", saved)
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")
    before = status("VmRSS")
    tiepoint.open(folder).load("a", fresh)
    growth = status("VmHWM") - before
    assert all(map(torch.equal, saved.parameters(), fresh.parameters()))
    return growth / sum(parameter.nbytes for parameter in fresh.parameters())


@pytest.mark.parametrize("kind", ["split", "watched"])
def test_hooks_cost_no_second_copy(folder, kind):
    assert in_processes(1, growth_in_a_load, folder, kind)[0] < 0.4
