"""Each optimizer of PyTorch, timm and pytorch_optimizer, beside torch.save and load_state_dict."""

import collections
import enum
import functools
import inspect
import random
import types

import numpy as np
import pytest
import pytorch_optimizer
import timm.optim
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import tiepoint
from checks import assert_same
from ranks import in_processes
from resuming import batch, load_stock, parameters_of
from skips import STOCK_CANNOT, except_for

pytestmark = pytest.mark.filterwarnings("ignore:.*:UserWarning:(torch|timm|pytorch_optimizer)")
LEGS = [range(6), range(6, 12), range(12, 18)]


def of_pytorch(kind, model):
    matrices = [p for p in model.parameters() if p.ndim == 2]
    options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2, "lr": 0.1}}.get(kind.__name__, {})
    parameters = matrices if kind.__name__ == "Muon" else model.parameters()
    return kind(parameters, **{"lr": 0.01} | options)


def of_timm(name, model):
    return timm.optim.create_optimizer_v2(model, name, lr=0.001, weight_decay=0.01)


def of_the_collection(kind, model):
    arguments, source = inspect.signature(kind).parameters, inspect.getsource(kind)
    parameters = list(model.parameters())
    matrices, vectors = ([p for p in parameters if (p.ndim == 2) == is_2] for is_2 in (True, False))
    if "use_muon" in source:
        parameters = [
            {"params": matrices, "use_muon": True},
            {"params": vectors, "use_muon": False},
        ]
    elif "GaLore" in source:
        low_rank = {"rank": 2, "update_proj_gap": 4, "scale": 1.0, "projection_type": "std"}
        parameters = [{"params": matrices} | low_rank, {"params": vectors}]
    elif kind.__name__ == "SpectralSphere":
        parameters = matrices
    known = {
        "params": parameters,
        "model": model,
        "optimizer": torch.optim.Adam(parameters),
        "base_optimizer": torch.optim.Adam,
        "num_iterations": 20,
        "num_data": 6,
    }
    if kind.__name__ == "GSAM":
        rho = types.SimpleNamespace(step=lambda: 0.05)
        known |= {"base_optimizer": known["optimizer"], "rho_scheduler": rho}
    first = next(iter(arguments))
    return kind(**{first: parameters} | {key: known[key] for key in known if key in arguments})


def _classes(module):
    kinds = {name: getattr(module, name) for name in dir(module)}
    return {
        name: kind
        for name, kind in kinds.items()
        if isinstance(kind, type)
        and issubclass(kind, torch.optim.Optimizer)
        and name != "Optimizer"
    }


_TIMM = [*timm.optim.list_optimizers(exclude_filters=["fused*", "bnb*"]), "lookahead_adam"]
MAKERS = (
    {f"torch.{n}": functools.partial(of_pytorch, k) for n, k in _classes(torch.optim).items()}
    | {f"timm.{name}": functools.partial(of_timm, name) for name in _TIMM}
    | {n: functools.partial(of_the_collection, k) for n, k in _classes(pytorch_optimizer).items()}
)


# PyTorch's own files do not resume these exactly, or they need several ranks.
NOT_ALONE = ["DistributedMuon", "DeMo", "SafeFP16Optimizer", "timm.adahessian"]
# These fail in their own step, with no checkpoint in sight. FlashAdamW does so on four ranks.
_NOT_ON_DTENSORS = """
    A2Grad ADOPT APOLLO ASGD AdaFactor AdaGC AdaGO AdaHessian AdaLOMO AdaNorm AdaSmooth Adalite
    AdamMini AdamP Adan Aida AliG Alice ApolloDQN BSAM CAME DASH DAdaptAdaGrad DAdaptAdam DAdaptAdan
    DAdaptLion DAdaptSGD DiffGrad EmoFact FAdam FTRL Fira FlashAdamW FriendlySAM GSAM KLSOAP
    KLShampoo Kron LARS Lamb LoRARite LookSAM MADGRAD MARS Magma NorMuon NovoGrad OrthoGrad Prodigy
    RACS ROSE Ranger21 SAM SGDP SM3 SOAP SPAM SPlus SRMM SSAM SWATS SaRA Shampoo SophiaH
    SpectralSphere StableAdamW StableSPAM TRAC WSAM timm.adamp timm.adamuon timm.cadafactor
    timm.cadafactorbv timm.cadafactorbvc timm.cadamc timm.cadamp timm.cadamw timm.cadan timm.cadanw
    timm.cadopt timm.cadoptc timm.cadoptw timm.clamb timm.clambw timm.claprop timm.clion timm.clionc
    timm.cmars timm.cnadamc timm.cnadamw timm.crmsproptf timm.csgdc timm.csgdp timm.csgdw timm.kron
    timm.kronc timm.kronw timm.mars timm.nadamuon timm.novograd timm.novogradc timm.novogradw
    timm.sgdp torch.Adafactor torch.Rprop torch.SparseAdam
"""
NOT_SPREAD = {"ddp": ["AdaHessian", "SophiaH"], "fsdp2": _NOT_ON_DTENSORS.split()}


def job(name, layout=None):
    torch.manual_seed(0)
    # gloo gathers only tensors of one shape.
    wide = 4 if name == "DistributedMuon" else 8
    layers = nn.Linear(4, wide), nn.Linear(wide, wide), nn.Linear(wide, 4)
    model = nn.Sequential(layers[0], nn.Tanh(), layers[1], nn.Tanh(), layers[2])
    if layout == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = MAKERS[name](model)
    return DistributedDataParallel(model) if layout == "ddp" else model, optimizer


def train(model, optimizer, steps):
    kind = type(optimizer).__name__
    wants_hessians = kind.lower() in ("adahessian", "sophiah")
    if hasattr(optimizer, "train"):
        optimizer.train()
    for step in steps:
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(step)

        @torch.enable_grad()
        def closure(step=step):
            model.zero_grad()
            loss = (model(batch(step)) - 1).square().mean()
            if kind.endswith("LOMO"):
                return optimizer.fused_backward(loss, 0.01)
            loss.backward(create_graph=wants_hessians)
            for parameter in model.parameters() if kind == "SparseAdam" else ():
                parameter.grad = parameter.grad.to_sparse(1)
            return (None, loss) if kind == "GSAM" else loss

        closure()
        if not kind.endswith("LOMO"):
            with torch.set_grad_enabled(wants_hessians):
                optimizer.step(None if wants_hessians else closure)
    return parameters_of(model)


def stock_is_exact(name, layout=None):
    """The unbroken run's weights, if two resumes through PyTorch's own files end with those."""
    try:
        saved = job(name, layout)
        for steps in LEGS:
            result = train(*saved, steps)
            load_stock(saved, saved := job(name, layout))
        assert_same(result, train(*job(name, layout), range(LEGS[-1].stop)))
    except Exception:
        return None
    return result


def leg(folder, name, steps, layout=None):
    model, optimizer = job(name, layout)
    with tiepoint.Checkpointer(folder / name) as ckpt:
        if steps.start:
            ckpt.load("latest", model, optimizer=optimizer)
        result = train(model, optimizer, steps)
        ckpt.save(f"step-{steps.stop}", model, optimizer=optimizer)
    return result


@pytest.mark.parametrize("name", except_for(MAKERS, NOT_ALONE, STOCK_CANNOT))
def test_it_resumes_exactly_twice(tmp_path, name):
    expected = stock_is_exact(name)
    for steps in LEGS:
        result = leg(tmp_path, name, steps)
    assert_same(result, expected)


@pytest.mark.parametrize("name", NOT_ALONE)
def test_what_is_left_out_does_not_resume_through_pytorchs_files(name):
    assert stock_is_exact(name) is None


def whole(value):
    """With DTensors gathered, objects as their attributes, and no empty state."""
    if isinstance(value, torch.Tensor):
        return (value.full_tensor() if hasattr(value, "full_tensor") else value).detach().clone()
    if isinstance(value, dict):
        items = {key: whole(item) for key, item in value.items()}
        return {key: item for key, item in items.items() if type(item) is not dict or item}
    if isinstance(value, (list, tuple, collections.deque)):
        return [whole(item) for item in value]
    is_object = hasattr(value, "__dict__") and not isinstance(value, enum.Enum)
    return None if callable(value) else whole(vars(value)) if is_object else value


def outcomes(body, names, *arguments):
    """What `body` gives for each optimizer, or its exception as text."""
    results = {}
    for name in names:
        try:
            results[name] = body(name, *arguments)
        except Exception as error:
            results[name] = repr(error)
    return results


def save_spread(name, folder, layout):
    model, optimizer = job(name, layout)
    train(model, optimizer, range(3))
    with tiepoint.Checkpointer(folder / name) as ckpt:
        ckpt.save("a", model, optimizer=optimizer)
    return whole(optimizer.state_dict())


def load_spread(name, folder, layout):
    model, optimizer = job(name, layout)
    with tiepoint.Checkpointer(folder / name) as ckpt:
        ckpt.load("a", model, optimizer=optimizer)
    state = whole(optimizer.state_dict())
    train(model, optimizer, range(3, 4))
    return state


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_its_state_comes_back_on_another_number_of_ranks(tmp_path, layout):
    names = [name for name in MAKERS if name not in NOT_ALONE and name not in NOT_SPREAD[layout]]
    saved = in_processes(2, outcomes, save_spread, names, tmp_path, layout, timeout=1200)[0]
    loaded = in_processes(4, outcomes, load_spread, names, tmp_path, layout, timeout=1200)[0]
    assert not {n: one for n in names for one in (saved[n], loaded[n]) if isinstance(one, str)}
    for name in names:
        assert_same(loaded[name], saved[name], name)


def resume_across_ranks(folder, legs):
    return [leg(folder, "DistributedMuon", steps, "ddp") for steps in legs][-1]


def test_distributed_muon_resumes_on_the_same_ranks_and_on_others(tmp_path):
    expected = in_processes(2, stock_is_exact, "DistributedMuon", "ddp")[0]
    in_processes(2, resume_across_ranks, tmp_path, [range(3), range(3, 6)])
    in_processes(4, resume_across_ranks, tmp_path, [range(6, 9), range(9, 12)])
    assert_same(in_processes(2, resume_across_ranks, tmp_path, LEGS[2:])[0], expected)
