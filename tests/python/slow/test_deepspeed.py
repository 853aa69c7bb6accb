"""DeepSpeed's ZeRO on the CPU. Every rank sees the same batches, so any layout trains alike."""

import os
import sys
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers

import tiepoint
import training
from checks import assert_same, weights
from manual import FRAMEWORKS, run_examples
from models import Tied, from_pretrained, tiny, tokens, train
from ranks import PRELOADED, in_processes
from tiepoint.transformers import Trainer
from trainers import stopped

os.environ["DS_ACCELERATOR"] = "cpu"
PRELOADED.append("deepspeed")

BF16 = {"bf16": {"enabled": True}}
SETTINGS = {
    "1": {"zero_optimization": {"stage": 1}},
    "2": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}},
    "3": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 20}},
    "1-bf16": {"zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}}
    | BF16,
    "2-bf16": {"zero_optimization": {"stage": 2}} | BF16,
    "3-bf16": {"zero_optimization": {"stage": 3, "sub_group_size": 500}} | BF16,
}
SETTINGS["2-fp16"] = {
    "zero_optimization": {"stage": 2},
    "fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 1},
}
SETTINGS["2-offload"] = BF16 | {
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
    "zero_force_ds_cpu_optimizer": False,
}
SETTINGS["3-offload"] = SETTINGS["2-offload"] | {
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu"},
        "offload_param": {"device": "cpu"},
    }
}


def imported():
    import deepspeed

    training.as_launched()
    # It would compile its shared-memory collectives, for which gloo's do as well.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    return deepspeed


def two_groups(model, seed=0):
    model.model.norm.weight.requires_grad = False
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim == n], "lr": 0.01 * n + seed} for n in (1, 2)
    ]
    return torch.optim.AdamW(groups)


def start(setting, seed, model=None):
    model = model or tiny("llama", seed)
    optimizer = two_groups(model, seed) if hasattr(model, "config") else None
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0} | SETTINGS[setting]
    return imported().initialize(model=model, optimizer=optimizer, config=config)[0]


def steps(engine, numbers):
    for number in numbers:
        batch = tokens(number)
        logits = engine(batch).logits.float()
        target = batch.roll(1).flatten()
        engine.backward(torch.nn.functional.cross_entropy(logits.flatten(0, 1), target))
        engine.step()
    # DeepSpeed links its views of the state when only the first group has any.
    getattr(engine.optimizer, "_relink_hp_params_optimizer_state", dict)()


def gathered(engine):
    with imported().zero.GatheredParameters(list(engine.parameters())):
        return weights(engine.module)


def everything(engine):
    """As DeepSpeed's own functions gather it."""
    utils, state = imported().utils, {}
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            state[name] = [utils.safe_get_full_fp32_param(parameter)] + [
                utils.safe_get_full_optimizer_state(parameter, key)
                for key in ("exp_avg", "exp_avg_sq")
            ]
    rates = [group["lr"] for group in engine.optimizer.param_groups]
    return gathered(engine), state, rates, engine.global_steps


def drifts(folder):
    engine, resumed = start("2", 0), start("2", 1)
    steps(engine, range(1))
    engine.module.model.norm.weight.data[0] += torch.distributed.get_rank()
    with warnings.catch_warnings(), tiepoint.Checkpointer(folder) as ckpt:
        warnings.filterwarnings("ignore", "the replicas of 'model.norm.weight' differ")
        ckpt.save("a", engine, optimizer=engine.optimizer)
        ckpt.load("a", resumed, optimizer=resumed.optimizer)
    assert_same(weights(resumed.module), weights(engine.module))


def test_each_rank_gets_back_weights_that_have_drifted(folder):
    in_processes(2, drifts, folder)


def resumes(folder, setting):
    engine, resumed = start(setting, 0), start(setting, 1)
    steps(engine, range(2))
    saved = gathered(engine)
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.save_async("a", engine, optimizer=engine.optimizer)
        steps(engine, range(2, 4))
        # The second load goes into an optimizer that has state, and gathered parameters.
        for _ in range(2):
            ckpt.load("a", resumed, optimizer=resumed.optimizer)
            steps(resumed, range(2, 4))
            assert_same(everything(resumed), everything(engine))
            scales = [getattr(one.optimizer, "loss_scale", 1) for one in (engine, resumed)]
            assert scales[0] == scales[1]
    return saved, type(engine.optimizer).__name__


@pytest.mark.parametrize("setting", SETTINGS)
def test_training_goes_on_as_if_never_stopped(folder, setting):
    saved, kind = in_processes(2, resumes, folder, setting)[0]
    assert kind.endswith("Stage3") == setting.startswith("3")
    assert (kind == "BF16_Optimizer") == (setting == "1-bf16")
    info = tiepoint.open(folder).latest()
    assert info.ties == [["model.embed_tokens.weight", "lm_head.weight"]]
    assert_same(weights(from_pretrained(type(tiny("llama")), info.path)), saved)


def save(folder, setting):
    engine = start(setting, 0)
    steps(engine, range(2))
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.save("a", engine, optimizer=engine.optimizer)
    return everything(engine)


def load(folder, settings):
    results = []
    for engine in (start(setting, 1) for setting in settings):
        with tiepoint.Checkpointer(folder) as ckpt:
            ckpt.load("a", engine, optimizer=engine.optimizer)
        results.append(everything(engine))
    return results


@pytest.mark.parametrize("setting", ["2-bf16", "3-bf16"])
def test_every_stage_loads_it_on_another_number_of_ranks(folder, setting):
    saved = in_processes(2, save, folder, setting)[0]
    assert_same(in_processes(3, load, folder, ["1-bf16", "2-bf16", "3-bf16"])[2], [saved] * 3)


@pytest.mark.parametrize("setting", ["2", "3"])
def test_a_plain_optimizer_goes_on_from_it(ckpt, folder, setting):
    in_processes(3, save, folder, setting)
    model, resumed = tiny("llama"), tiny("llama", 1)
    train(model, two_groups(model), range(4))
    optimizer = two_groups(resumed, 1)
    ckpt.load("a", resumed, optimizer=optimizer)
    train(resumed, optimizer, range(2, 4))
    torch.testing.assert_close(weights(resumed), weights(model), atol=2e-4, rtol=0)


def load_plain(folder, setting):
    engine = start(setting, 1, Tied(1))
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.load("a", engine, optimizer=engine.optimizer, cast=True)
        return everything(engine)[1]


@pytest.mark.parametrize("setting", ["1", "3"])
def test_it_takes_a_plain_optimizers_state_and_zeros_for_none(ckpt, folder, setting):
    model = Tied()
    train(model, optimizer := torch.optim.AdamW(model.parameters()), range(2))
    ckpt.save("a", model, optimizer=optimizer)
    ckpt.close()
    loaded = in_processes(2, load_plain, folder, setting)[0]
    for name, parameter in model.named_parameters():
        state, zeros = optimizer.state.get(parameter, {}), torch.zeros_like(parameter)
        expected = [parameter, state.get("exp_avg", zeros), state.get("exp_avg_sq", zeros)]
        assert_same(loaded[name], expected, name)


def weights_alone(folder, setting):
    expected, engine = start(setting, 0), start(setting, 1)
    engine.optimizer.param_groups[0]["lr"], engine.optimizer.param_groups[1]["lr"] = 0.01, 0.02
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.load("a", engine, cast=True)
        with pytest.raises(tiepoint.UsageError, match="with its engine as the model"):
            ckpt.save("b", expected, optimizer=engine.optimizer)
    for one in (expected, engine):
        steps(one, range(1))
    assert_same(everything(engine), everything(expected))


@pytest.mark.parametrize("setting", ["2-bf16", "3-bf16"])
def test_weights_that_are_loaded_alone_outlast_the_next_step(folder, setting):
    with tiepoint.Checkpointer(folder) as ckpt:
        ckpt.save("a", tiny("llama"))
    in_processes(2, weights_alone, folder, setting)


def through_accelerate(folder):
    import accelerate

    from tiepoint.accelerate import load_state, save_state

    imported()
    config = {"train_micro_batch_size_per_gpu": 2} | SETTINGS["3"]
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config)
    accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
    model = tiny("llama")
    engine, _ = accelerator.prepare(model, two_groups(model))
    steps(engine, range(2))
    saved = everything(engine)
    save_state(accelerator, folder / "a")
    steps(engine, range(2, 3))
    load_state(accelerator, folder / "a")
    assert_same(everything(engine), saved)


def test_save_state_and_load_state_cover_an_engine(folder):
    in_processes(2, through_accelerate, folder)


def example():
    return run_examples(FRAMEWORKS, "DeepSpeed", engine=start("3", 0))


def test_the_manuals_example():
    assert in_processes(1, example) == [1]


def with_trainer(folder, mode, resume, stop=None, adapter=False, kind=Trainer):
    """Every rank has the same examples, so a sum over 2 or 4 of them is exact."""
    imported()
    if mode == "fsdp2":
        training.allow_fsdp_on_the_cpu()
        options = {"fsdp": True, "fsdp_config": {"version": 2}}
    else:
        sizes = dict.fromkeys(("train_micro_batch_size_per_gpu", "train_batch_size"), "auto")
        options = {
            "deepspeed": sizes | {"gradient_clipping": 0, "zero_optimization": {"stage": mode}}
        }
    batch = 4 // torch.distributed.get_world_size()
    arguments = training.arguments(
        folder, max_steps=4, per_device_train_batch_size=batch, max_grad_norm=0, **options
    )
    model = tiny("llama")
    if adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    one = kind(model, arguments, train_dataset=training.examples(1) * 20)
    assert one.is_fsdp_enabled if mode == "fsdp2" else one.is_deepspeed_enabled
    if stop:
        return stopped(one, stop)
    one.train(resume_from_checkpoint=resume)
    if kind is not transformers.Trainer:
        one.save_model(folder / "final")
    return training.whole_weights(one.model) if mode == "fsdp2" else gathered(one.deepspeed)


@pytest.mark.parametrize(("stage", "adapter"), [(1, False), (2, False), (3, False), (3, True)])
def test_the_trainer_resumes_as_the_stock_one_runs(folder, tmp_path, stage, adapter):
    given = stage, None, None, adapter, transformers.Trainer
    expected = in_processes(2, with_trainer, tmp_path / "stock", *given)[0]
    in_processes(2, with_trainer, folder, stage, None, 3, adapter)
    assert_same(in_processes(2, with_trainer, folder, stage, True, None, adapter)[0], expected)
    if adapter:
        opened = peft.PeftModel.from_pretrained(tiny("llama"), folder / "final")
    else:
        opened = from_pretrained(type(tiny("llama")), folder / "final")
    assert_same(weights(opened), expected)


class WithNotes(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        Path(output_dir, "notes.txt").write_text("notes")


def test_a_subclasss_files_lie_beside_a_sharded_model(folder):
    expected = in_processes(2, with_trainer, folder, 3, None, None, False, WithNotes)[0]
    assert_same(weights(from_pretrained(type(tiny("llama")), folder / "final")), expected)
    for saved in (folder / "final", folder / "checkpoint-4"):
        assert (saved / "notes.txt").exists() and not list(saved.glob("global_step*"))


@pytest.mark.parametrize(("ranks", "mode"), [(4, 2), (1, 3), (2, "fsdp2")])
def test_the_trainer_resumes_on_other_ranks_and_under_fsdp2(folder, tmp_path, ranks, mode):
    expected = in_processes(2, with_trainer, tmp_path / "unbroken", 3, None)[0]
    in_processes(2, with_trainer, folder, 3, None, 3)
    found = in_processes(ranks, with_trainer, folder, mode, True)[0]
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)
