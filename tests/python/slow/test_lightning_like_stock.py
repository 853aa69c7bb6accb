"""What Lightning does with its own checkpoints, it does with ours: hooks, the command line, the
loggers and the Tuner. Each test runs the same program with both strategies."""

import os
import shutil
import signal
import sys
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks, plugins
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import tiepoint
import tiepoint.lightning as ours
from checks import assert_same, on_disk
from lightning_runs import Net, data, fit, launched, listed, make
from ranks import in_processes
from training import whole_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


def both(tmp_path, program):
    """Runs `program(strategy, folder)` with Lightning's strategy and with ours."""
    kinds = lightning.pytorch.strategies.SingleDeviceStrategy, ours.SingleDeviceStrategy
    expected, found = (program(kind, tmp_path / kind.__module__) for kind in kinds)
    assert_same(found, expected)
    return found


def clear_moments(checkpoint):
    checkpoint["optimizer_states"][0]["state"].clear()


def halve_moments(checkpoint):
    for state in checkpoint["optimizer_states"][0]["state"].values():
        state["exp_avg"].data.mul_(0.5)


def replace_moments(checkpoint):
    saved = checkpoint["optimizer_states"][0]
    halved = {n: state | {"exp_avg": state["exp_avg"] / 2} for n, state in saved["state"].items()}
    checkpoint["optimizer_states"] = [saved | {"state": halved}]


def change_options(checkpoint):
    checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.7


def drop_optimizers(checkpoint):
    checkpoint["optimizer_states"] = []


def double_a_weight(checkpoint):
    checkpoint["state_dict"]["layers.0.weight"] = checkpoint["state_dict"]["layers.0.weight"] * 2


def double_a_weights_data(checkpoint):
    weight = checkpoint["state_dict"]["layers.0.weight"]
    weight.data = weight * 2


def drop_a_weight(checkpoint):
    del checkpoint["state_dict"]["layers.0.weight"]


def add_a_note(checkpoint):
    checkpoint["state_dict"]["note"] = "no tensor"


EDITS = [
    clear_moments,
    halve_moments,
    replace_moments,
    change_options,
    drop_optimizers,
    double_a_weight,
    double_a_weights_data,
    drop_a_weight,
    add_a_note,
]


def resume_with(strategy, folder, owner, hook, edit):
    for epochs, path in ((1, None), (2, folder / "epoch=0.ckpt"), (3, folder / "epoch=1.ckpt")):
        model, callback = Net(seed=epochs), lightning.Callback()
        model.strict_loading = False
        trainer = make(strategy(), folder, epochs, callback, filename="{epoch}", save_top_k=-1)
        owners = {"module": model, "callback": callback, "precision": trainer.precision_plugin}
        setattr(owners[owner], hook, lambda *given: edit(given[-1]))
        weights = fit(trainer, model, path)
    return weights


@pytest.mark.parametrize("hook", ["on_load_checkpoint", "on_save_checkpoint"])
@pytest.mark.parametrize(
    ("owner", "edit"),
    [
        *(("module", edit) for edit in EDITS),
        *((o, clear_moments) for o in ("callback", "precision")),
    ],
)
def test_a_hook_may_edit_the_checkpoint(tmp_path, hook, owner, edit):
    both(tmp_path, lambda strategy, folder: resume_with(strategy, folder, owner, hook, edit))


class Watching(Net):
    def __init__(self, width=5, seed=0):
        super().__init__(width, seed)
        self.norm, self.seen = nn.BatchNorm1d(2), []

    def on_load_checkpoint(self, checkpoint):
        state_dict = checkpoint["state_dict"]
        shown = [list(state_dict.items()), dict(state_dict._metadata), sorted(checkpoint)]
        self.seen.append([*shown, list(checkpoint.get("optimizer_states", []))])

    def on_save_checkpoint(self, checkpoint):
        checkpoint["large"] = [torch.arange(20000.0)]
        checkpoint["steps"] = [len(one["state"]) for one in checkpoint.get("optimizer_states", [])]


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_hook_sees_what_lightning_would_show_it(tmp_path, weights_only):
    def program(strategy, folder):
        trainer = make(strategy(), folder, 1, filename="a", save_weights_only=weights_only)
        fit(trainer, model := Watching())
        trainer.test(model, data(), ckpt_path="best", verbose=False)
        loaded = lightning.Fabric(accelerator="cpu").load(folder / "a.ckpt")
        again = Watching.load_from_checkpoint(folder / "a.ckpt")
        return model.seen, again.seen, loaded["large"], loaded["steps"]

    both(tmp_path, program)


class Renamed(Net):
    """Its layers have moved to `body`."""

    def __init__(self):
        super().__init__(seed=9)
        self.body = self._modules.pop("layers")

    @property
    def layers(self):
        return self._modules.get("body") or self._modules["layers"]

    def on_load_checkpoint(self, checkpoint):
        saved = checkpoint["state_dict"]
        checkpoint["state_dict"] = {key.replace("layers", "body"): saved[key] for key in saved}


def resume_renamed(strategy, folder):
    fit(make(strategy(), folder, 1, filename="a"), Net())
    return fit(make(strategy(), folder, 2, filename="b"), Renamed(), folder / "a.ckpt")


def test_the_optimizer_follows_a_hook_that_renames(tmp_path):
    both(tmp_path, resume_renamed)


class Partial(Net):
    """As in Lightning's manual, it leaves what it does not train out of its state_dict."""

    def __init__(self, width=5, seed=0):
        super().__init__(width, seed)
        self.frozen, self.strict_loading = nn.Linear(2, 2).requires_grad_(False), False

    def state_dict(self):
        return {key: value for key, value in super().state_dict().items() if "frozen" not in key}


class Wide(Net):
    def __init__(self, width=6000, seed=0):
        super().__init__(width, seed)


class Thawing(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.layers[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.layers[0], optimizer)


class Finetuned(Net):
    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=0.1)


@pytest.mark.parametrize(
    ("kind", "callback"),
    [
        (Partial, lightning.Callback),
        (Wide, callbacks.EMAWeightAveraging),
        (Wide, lambda: callbacks.StochasticWeightAveraging(0.01, 1, device="cpu")),
        (Finetuned, Thawing),
    ],
)
def test_lightnings_callbacks_resume(tmp_path, kind, callback):
    def program(strategy, folder):
        for seed, path in enumerate((None, folder / "epoch=1.ckpt")):
            trainer = make(strategy(), folder, 4, callback(), filename="{epoch}", save_top_k=-1)
            weights = fit(trainer, kind(seed=seed), path)
        return weights

    with pytest.warns(tiepoint.CheckpointWarning, match="roll"):
        both(tmp_path, program)


class Zero(Net):
    def configure_optimizers(self):
        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=0.1)


class Averaging(lightning.Callback):
    """Keeps a copy of the weights that is sharded as they are."""

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint["halves"] = {key: one / 2 for key, one in checkpoint["state_dict"].items()}

    def on_load_checkpoint(self, trainer, module, checkpoint):
        module.load_state_dict(checkpoint["halves"])


def edits_on_ranks(kind, folder):
    def strategy():
        return launched(kind) if dist.is_initialized() else kind()

    results = [resume_renamed(strategy, folder / "renamed")]
    for hook in ("on_load_checkpoint", "on_save_checkpoint"):
        for edit in (replace_moments, double_a_weight, drop_a_weight):
            results.append(
                resume_with(strategy, folder / hook / edit.__name__, "module", hook, edit)
            )
    for epochs, path in ((1, None), (2, folder / "a.ckpt")):
        weights = fit(make(strategy(), folder, epochs, Averaging(), filename="a"), Net(), path)
    return [*results, weights]


@pytest.mark.parametrize("kind", [ours.DDPStrategy, ours.ModelParallelStrategy])
def test_hooks_act_on_several_ranks_as_in_one_process(tmp_path, kind):
    expected = edits_on_ranks(lightning.pytorch.strategies.SingleDeviceStrategy, tmp_path / "stock")
    for found in in_processes(2, edits_on_ranks, kind, tmp_path / "ours"):
        assert_same(found, expected)


def zero_with_hooks(folder):
    results = []
    for kind in (lightning.pytorch.strategies.DDPStrategy, ours.DDPStrategy):
        place = folder / kind.__module__
        for epochs, path in ((1, None), (2, place / "a.ckpt")):
            model = Zero(seed=epochs)
            model.on_load_checkpoint = halve_moments
            model.on_save_checkpoint = lambda c: dist.get_rank() or change_options(c)
            weights = fit(make(launched(kind), place, epochs, filename="a"), model, path)
        results.append(weights)
    assert_same(*results)


def test_a_hook_on_the_first_rank_gets_a_sharded_optimizers_whole_state(tmp_path):
    in_processes(2, zero_with_hooks, tmp_path)


class Heated(Net):
    def __init__(self, heat: int = 1):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return data()

    predict_dataloader = train_dataloader

    def forward(self, batch):
        return self.layers(batch) * self.hparams.heat


def test_the_command_line_builds_the_model_from_the_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])

    def program(strategy, folder):
        options = [
            f"--trainer.strategy={{class_path: {strategy.__module__}.{strategy.__name__}}}",
            f"--trainer.default_root_dir={folder}",
            "--trainer.enable_progress_bar=false",
            "--trainer.max_epochs=1",
            "--seed_everything=0",
        ]
        fitted = LightningCLI(Heated, args=["fit", "--model.heat=4", *options])
        path = fitted.trainer.checkpoint_callback.best_model_path
        predicted = LightningCLI(Heated, args=["predict", f"--ckpt_path={path}", *options])
        assert predicted.trainer.ckpt_path == path
        models = predicted.model, Heated.load_from_checkpoint(path)
        return [(model.hparams.heat, whole_weights(model)) for model in models]

    assert both(tmp_path, program)[0][0] == 4


@pytest.mark.parametrize("log_model", ["all", True])
def test_a_logger_gets_each_checkpoint_as_lightnings_own_file(tmp_path, monkeypatch, log_model):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")

    def program(strategy, folder):
        logger = MLFlowLogger(tracking_uri=f"file:{folder}/mlruns", log_model=log_model)
        trainer = make(strategy(), folder / "run", 2, monitor="loss", save_top_k=2, save_last=True)
        trainer.logger = logger
        fit(trainer, Net())
        (artifacts,) = folder.glob(f"mlruns/*/{logger.run_id}/artifacts")
        found = {}
        for path in sorted(artifacts.glob("*/*.ckpt")):
            saved = torch.load(path)
            aliases = path.with_name("aliases.txt").read_text()
            found[path.name] = [
                aliases,
                saved["state_dict"],
                saved["optimizer_states"],
                sorted(saved),
            ]
        return found

    assert len(both(tmp_path, program)) == 3


class Tuned(Net):
    def __init__(self):
        super().__init__()
        self.lr, self.batch_size = 0.1, 2

    def train_dataloader(self):
        rows = torch.rand(64, 3, generator=torch.Generator().manual_seed(0))
        return torch.utils.data.DataLoader(rows, batch_size=self.batch_size)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


@pytest.mark.parametrize("as_callbacks", [False, True])
def test_the_tuner_finds_the_same_and_leaves_nothing(tmp_path, as_callbacks):
    def program(strategy, folder):
        finders = callbacks.BatchSizeFinder(max_trials=2), callbacks.LearningRateFinder(1e-4, 1, 30)
        trainer = make(strategy(), folder, 2, *(finders if as_callbacks else ()), save_top_k=-1)
        trainer._default_root_dir, model = str(folder), Tuned()
        if not as_callbacks:
            Tuner(trainer).scale_batch_size(model, max_trials=2)
            Tuner(trainer).lr_find(model, min_lr=1e-4, num_training=30)
        trainer.fit(model)
        left = sorted(set(os.listdir(folder)) - {".tiepoint"})
        return model.lr, model.batch_size, whole_weights(model), left

    assert both(tmp_path, program)[0] != 0.1


@pytest.mark.parametrize("name", ["latest", ".hidden.ckpt", "val/loss=0.5 a.ckpt"])
def test_a_checkpoint_may_have_any_name(tmp_path, name):
    def program(strategy, folder):
        for epochs, path in ((1, None), (2, folder / name), (3, folder / name)):
            trainer = make(strategy(), folder, epochs, save_top_k=0)
            weights = fit(trainer, Net(seed=epochs), path)
            trainer.save_checkpoint(folder / name)
        loaded = whole_weights(Net.load_from_checkpoint(folder / name))
        trainer.strategy.remove_checkpoint(folder / name)
        return weights, loaded, (folder / name).exists()

    both(tmp_path, program)


def test_a_metrics_name_may_have_a_slash(tmp_path):
    class Slashed(Net):
        def on_train_epoch_end(self):
            self.log("val/loss", -float(self.current_epoch))

    def program(strategy, folder):
        options = {"filename": "{val/loss:.1f}", "monitor": "val/loss", "save_last": "link"}
        for epochs, path in ((2, None), (4, "last")):
            trainer = make(strategy(), folder, epochs, **options)
            weights = fit(trainer, Slashed(seed=epochs), path)
        return weights, listed(folder), listed(folder / "val")

    both(tmp_path, program)


def test_a_fit_resumes_from_its_checkpoint_of_an_exception(tmp_path):
    class Failing(Net):
        def on_train_epoch_start(self):
            if (self.current_epoch, self.hparams.seed) == (1, 0):
                raise InterruptedError

    def program(strategy, folder):
        trainers = [
            make(strategy(), folder, 3, callbacks.OnExceptionCheckpoint(folder)) for _ in "ab"
        ]
        with pytest.raises(InterruptedError):
            fit(trainers[0], Failing())
        return fit(trainers[1], Failing(seed=1)), listed(folder)

    both(tmp_path, program)


def test_slurms_signal_saves_even_in_the_middle_of_a_save(tmp_path, monkeypatch):
    (tmp_path / "scontrol").symlink_to(shutil.which("true"))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name, value in {"JOB_ID": "7", "NTASKS": "1", "JOB_NAME": "a", "PROCID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    signals = []

    class Signalling:
        """Is pickled in the middle of a save."""

        def __reduce__(self):
            if signals:
                signal.raise_signal(signals.pop())
            return set, ()

    class Requeued(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["signal"] = Signalling()

    def program(strategy, folder):
        signals.append(signal.SIGUSR1)
        for epochs in (1, 2):
            trainer = make(strategy(), folder, epochs)
            trainer._default_root_dir = str(folder)
            weights = fit(trainer, Requeued(seed=epochs))
        return weights, Path(trainer.ckpt_path).name

    assert both(tmp_path, program)[1] == "hpc_ckpt_1.ckpt"


def test_a_plugin_that_would_never_save_is_refused_at_once(folder):
    class Uploading(plugins.TorchCheckpointIO):
        def save_checkpoint(self, *given, **named):
            raise AssertionError

    trainer = make(ours.SingleDeviceStrategy(checkpoint_io=Uploading()), folder, 1)
    with pytest.raises(tiepoint.UsageError, match="Uploading would never save"):
        fit(trainer, Net())
    assert trainer.global_step == 0


def test_lightnings_own_strategy_resumes_ours(tmp_path):
    expected = fit(make("auto", tmp_path / "unbroken", 2), Net())
    fit(make(ours.SingleDeviceStrategy(), tmp_path / "ours", 1, filename="a"), Net())
    assert_same(fit(make("auto", tmp_path, 2), Net(seed=1), tmp_path / "ours/a.ckpt"), expected)


def test_a_callbacks_large_tensors_are_not_pickled(folder):
    fit(make(ours.SingleDeviceStrategy(), folder, 1, callbacks.WeightAveraging()), Wide())
    info = tiepoint.open(folder).latest()
    assert Path(info.path, "lightning.pt").stat().st_size < on_disk(info)["layers.0.weight"].nbytes


@pytest.mark.parametrize("edit", [lambda _: None, clear_moments])
def test_a_checkpoint_laid_out_as_in_release_2_resumes(tmp_path, edit):
    fit(make("auto", tmp_path, 1, filename="a"), Net())
    rest, model = torch.load(tmp_path / "a.ckpt"), Net()
    (optimizer,), _ = model.configure_optimizers()
    model.load_state_dict(rest.pop("state_dict"))
    optimizer.load_state_dict(rest["optimizer_states"][0])
    torch.save(rest | {"optimizer_states": [{}]}, pickled := tmp_path / "lightning.pt")
    with tiepoint.Checkpointer(tmp_path / "old") as ckpt:
        ckpt.save("a.ckpt", model, optimizer=optimizer, files={pickled.name: pickled})
    results = []
    for strategy, path in (("auto", "a.ckpt"), (ours.SingleDeviceStrategy(), "old/a.ckpt")):
        (model := Net(seed=1)).on_load_checkpoint = edit
        results.append(
            fit(make(strategy, tmp_path / "next", 2, save_top_k=0), model, tmp_path / path)
        )
        results.append(whole_weights(Net.load_from_checkpoint(tmp_path / path)))
    assert_same(results[2:], results[:2])


def test_fabric_gives_what_its_own_file_would(tmp_path):
    def program(strategy, folder):
        is_ours = strategy is ours.SingleDeviceStrategy
        fabric = lightning.Fabric(
            accelerator="cpu", strategy=ours.FabricSingleDeviceStrategy() if is_ours else "auto"
        )
        first, second, loose = Net().layers, Net(seed=1).layers, nn.Parameter(torch.ones(2))
        parameters = [*first.parameters(), *second.parameters(), loose]
        optimizer = torch.optim.Adam(parameters, lr=0.1)
        sum(parameter.square().sum() for parameter in parameters).backward()
        optimizer.step()
        fabric.save(folder / "all", {"first": first, "second": second, "optimizer": optimizer})
        fabric.save(folder / "alone", {"optimizer": optimizer})
        fabric.save(folder / "raw", first.state_dict())
        results = [dict(sorted(fabric.load(folder / "all").items()))]
        for name in ("all", "alone"):
            state = {"optimizer": torch.optim.Adam(parameters)}
            results += [fabric.load(folder / name, state), state["optimizer"].state_dict()]
        fabric.load_raw(folder / "raw", second)
        return results, whole_weights(second)

    both(tmp_path, program)


def test_fabric_loads_an_optimizer_without_touching_its_parameters(tmp_path):
    results = []
    for strategy in ("auto", ours.FabricSingleDeviceStrategy()):
        fabric, model = lightning.Fabric(accelerator="cpu", strategy=strategy), Net().layers
        saved, fresh = (torch.optim.Adam(model.parameters()) for _ in range(2))
        sum(parameter.sum() for parameter in model.parameters()).backward()
        saved.step()
        fabric.save(path := tmp_path / f"{len(results)}.ckpt", {"optimizer": saved})
        nn.init.ones_(model[0].weight)
        fabric.load(path, {"optimizer": fresh})
        results.append([model.state_dict(), fresh.state_dict()])
    assert_same(*results)


def test_a_fit_from_the_best_checkpoint_abandons_no_other_of_its_step(tmp_path):
    def program(strategy, folder):
        path = None
        for epochs in (1, 2, 3):
            trainer = make(strategy(), folder, epochs, save_last=True)
            weights = fit(trainer, Net(seed=epochs), path)
            path = trainer.checkpoint_callback.best_model_path
        return weights, sorted(path.name for path in folder.glob("*.ckpt*"))

    both(tmp_path, program)
