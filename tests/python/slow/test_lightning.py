"""Lightning's Trainer and Fabric, with Lightning's own strategies as the control."""

import concurrent.futures
import threading
import time
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn
from torch.distributed.fsdp import fully_shard

import manual
import tiepoint
import tiepoint.lightning as ours
from checks import assert_same, on_disk
from lightning_runs import Net, data, fit, launched, listed, make
from ranks import in_processes
from training import whole_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


@pytest.mark.parametrize("save_last", [True, "link"])
@pytest.mark.parametrize("averages", [False, True])
def test_model_checkpoint_and_ckpt_path_keep_their_meaning(tmp_path, save_last, averages):
    results = []
    for strategy, name in ((lambda: "auto", "stock"), (ours.SingleDeviceStrategy, "ours")):
        for epochs, seed, path in ((3, 0, None), (5, 1, "last")):
            callbacks = [WeightAveraging()] if averages else []
            options = {"monitor": "loss", "save_top_k": 2, "save_last": save_last}
            trainer = make(strategy(), tmp_path / name, epochs, *callbacks, **options)
            weights = fit(trainer, model := Net(seed=seed), path)
        tested = trainer.test(model, data(), ckpt_path="best", verbose=False)
        results.append([weights, listed(tmp_path / name), tested])
    assert_same(results[1], results[0])


@pytest.mark.parametrize("name", ["0.ckpt", "mean.ckpt"])
def test_a_strip_or_an_average_gives_its_weights_and_refuses_a_fit(folder, name):
    class Large(lightning.Callback):
        def state_dict(self):
            return {"moving": torch.ones(200, 200)}

    def trainer(epochs):
        options = {"filename": "{epoch}", "auto_insert_metric_name": False, "save_top_k": -1}
        strategy = ours.SingleDeviceStrategy(checkpointer={"keep_state": 1})
        return make(strategy, folder, epochs, Large(), **options)

    fit(trainer(2), Net())
    tiepoint.average(folder, folder / "mean.ckpt", last=2)
    with pytest.warns(tiepoint.CheckpointWarning, match="Large.*cannot be restored"):
        loaded = ours.load_from_checkpoint(Net, folder / name)
    assert_same(dict(loaded.state_dict()), dict(tiepoint.open(folder).load(name).model))
    with pytest.warns(tiepoint.CheckpointWarning, match="cannot be restored"):
        assert trainer(2).test(Net(), data(), ckpt_path=folder / name, verbose=False)
    with pytest.raises(tiepoint.LayoutError, match="no optimizer state"):
        fit(trainer(3), Net(), folder / name)


def test_fabric_makes_up_no_optimizer_for_a_stripped_checkpoint(folder):
    fabric = lightning.Fabric(strategy=ours.FabricSingleDeviceStrategy(), accelerator="cpu")
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    for step in (1, 2):
        fabric.save(folder / f"step-{step}", {"model": model, "optimizer": optimizer})
    tiepoint.strip(folder / "step-1")
    assert list(fabric.load(folder / "step-1")) == ["model"]


def test_a_stock_checkpoint_resumes_and_is_never_written_over(folder, tmp_path):
    expected = fit(make("auto", tmp_path / "unbroken", 3), Net())
    fit(make("auto", folder, 2, save_last=True), Net())
    with pytest.warns(tiepoint.CheckpointWarning, match="last.ckpt.replaced"):
        trainer = make(ours.SingleDeviceStrategy(), folder, 3, save_last=True)
        assert_same(fit(trainer, Net(seed=1), "last"), expected)
    assert ours.load_from_checkpoint(Net, folder / "last.ckpt.replaced").hparams.seed == 0


def test_load_from_checkpoint_builds_the_module_from_its_hyperparameters(folder):
    expected = fit(trainer := make(ours.SingleDeviceStrategy(), folder, 1), Net(width=7))
    model = ours.load_from_checkpoint(Net, trainer.checkpoint_callback.best_model_path, seed=4)
    assert_same(whole_weights(model), expected)
    assert dict(model.hparams) == {"width": 7, "seed": 4}


class Forgetting(Net):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["mine"] = checkpoint["state_dict"].pop("layers.0.bias")

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["layers.0.bias"] = checkpoint["mine"]


def test_hooks_may_change_what_is_saved(folder, tmp_path):
    expected = fit(make("auto", tmp_path / "unbroken", 2), Net())
    fit(make(ours.SingleDeviceStrategy(), folder, 1, filename="a"), Forgetting())
    assert "layers.0.bias" not in on_disk(tiepoint.open(folder).latest())
    trainer = make(ours.SingleDeviceStrategy(), tmp_path / "next", 2)
    assert_same(fit(trainer, Forgetting(seed=1), folder / "a.ckpt"), expected)


class At(lightning.Callback):
    """Calls `action` with the module, as an epoch begins."""

    def __init__(self, epoch, action):
        self.epoch, self.action = epoch, action

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == self.epoch:
            self.action(module)


def interrupt(_):
    raise InterruptedError


def every_epoch(folder, epochs, *callbacks, **options):
    options = {"filename": "{epoch}", "save_top_k": -1, "save_last": True} | options
    return make(ours.SingleDeviceStrategy(), folder, epochs, *callbacks, **options)


def resumed_epoch(folder):
    trainer = every_epoch(folder, 99, *(At(epoch, interrupt) for epoch in range(9)))
    with pytest.raises(InterruptedError):
        fit(trainer, Net(), "last")
    return trainer.current_epoch


@pytest.mark.filterwarnings("ignore:.*passed over:tiepoint.CheckpointWarning")
def test_a_fit_from_an_older_checkpoint_rolls_back_at_its_first_commit(folder):
    def abandoned():
        return sorted(info.step for info in tiepoint.open(folder).list() if info.abandoned)

    fit(every_epoch(folder, 4), Net())
    with pytest.raises(InterruptedError):
        fit(every_epoch(folder, 4, At(1, interrupt)), Net(), folder / "epoch=0.ckpt")
    assert (abandoned(), resumed_epoch(folder)) == ([], 4)
    with pytest.warns(tiepoint.CheckpointWarning, match="roll(ed|s)? ?back"):
        fit(every_epoch(folder, 2), Net(), folder / "epoch=0.ckpt")
    assert (abandoned(), resumed_epoch(folder)) == ([4, 6, 8, 8], 2)
    tiepoint.open(folder).rollback("epoch=0.ckpt")
    assert resumed_epoch(folder) == 1


@pytest.mark.filterwarnings("ignore:.*(passed over|diverged):tiepoint.CheckpointWarning")
@pytest.mark.parametrize("save_last", [True, "link"])
def test_last_is_never_a_nan_and_the_last_sound_checkpoint_stays(folder, save_last):
    diverge = At(2, lambda module: module.layers[0].weight.data.fill_(torch.nan))
    fit(every_epoch(folder, 4, diverge, save_top_k=1, save_last=save_last), Net())
    assert resumed_epoch(folder) == 2


def test_a_fit_holds_the_line_until_it_ends(folder):
    def roll_back(_):
        with pytest.raises(tiepoint.Error, match="train"):
            tiepoint.open(folder).rollback("epoch=0.ckpt")
        raise InterruptedError

    with pytest.raises(InterruptedError):
        fit(every_epoch(folder, 2, At(1, roll_back)), Net())
    tiepoint.open(folder).rollback("epoch=0.ckpt")


@pytest.mark.filterwarnings("ignore::tiepoint.CheckpointWarning")
def test_a_second_fit_is_refused_while_the_first_trains_on(folder):
    has_begun = threading.Event()

    class Slow(lightning.Callback):
        def on_train_batch_end(self, *_):
            has_begun.set()
            time.sleep(0.05)

    first = every_epoch(folder, -1, Slow(), every_n_epochs=10**6, save_last=False)
    second = make(ours.SingleDeviceStrategy(checkpointer={"timeout": 3}), folder, 1)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        fitting = pool.submit(fit, first, Net())
        try:
            assert has_begun.wait(60)
            with pytest.raises(tiepoint.Error, match="train"):
                fit(second, Net())
        finally:
            first.should_stop = True
        fitting.result()
    assert second.global_step == 0


def fit_on_ranks(kind, folder, epochs, path):
    trainer = make(launched(kind), folder, epochs, filename="{epoch}")
    return fit(trainer, Net(seed=epochs - 1), path)


def test_a_run_goes_from_ddp_to_model_parallel_and_back(folder, tmp_path):
    expected = fit(make("auto", tmp_path / "unbroken", 3), Net())
    in_processes(2, fit_on_ranks, ours.DDPStrategy, folder, 1, None)
    in_processes(4, fit_on_ranks, ours.ModelParallelStrategy, folder, 2, folder / "epoch=0.ckpt")
    found = in_processes(2, fit_on_ranks, ours.DDPStrategy, folder, 3, folder / "epoch=1.ckpt")
    assert_same(found[0], expected)


def use_fabric(kind, folder, step):
    strategy = launched(kind) if dist.is_initialized() else kind()
    devices = dist.get_world_size() if dist.is_initialized() else 1
    fabric = lightning.Fabric(strategy=strategy, accelerator="cpu", devices=devices)
    fabric.launch()
    model, other = fabric.setup_module(Net(seed=step).layers), nn.Linear(2, 2)
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=0.1))
    state = {"model": model, "other": other, "optimizer": optimizer, "step": None}
    if step:
        assert fabric.load(folder / f"step-{step}", state) == {"note": "left over"}
        assert state["step"] == step
    for batch in data():
        fabric.backward((model(batch) - batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
    fabric.save(folder / f"step-{step + 1}", state | {"step": step + 1, "note": "left over"})
    return whole_weights(model)


def shard(model, mesh):
    return fully_shard(model, mesh=mesh["data_parallel"])


class ShardingParallel(ours.FabricModelParallelStrategy):
    def __init__(self, **named):
        super().__init__(shard, **named)


def test_fabric_goes_from_one_process_to_ddp_and_model_parallel(folder, tmp_path):
    for step in range(4):
        expected = use_fabric(lightning.fabric.strategies.SingleDeviceStrategy, tmp_path, step)
    use_fabric(ours.FabricSingleDeviceStrategy, folder, 0)
    in_processes(2, use_fabric, ours.FabricDDPStrategy, folder, 1)
    in_processes(2, use_fabric, ShardingParallel, folder, 2)
    assert_same(use_fabric(ours.FabricSingleDeviceStrategy, folder, 3), expected)


def test_fabrics_filter_leaves_tensors_out(folder):
    fabric = lightning.Fabric(strategy=ours.FabricSingleDeviceStrategy(), accelerator="cpu")
    fabric.save(folder / "a", {"net": Net()}, filter={"net": lambda key, _: "bias" in key})
    assert list(fabric.load(Path(folder, "a"))["net"]) == ["layers.0.bias"]


def test_the_manuals_example():
    assert manual.run_examples(manual.FRAMEWORKS, "Lightning", Net=Net, batches=data())
