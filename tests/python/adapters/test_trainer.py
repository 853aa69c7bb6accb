import json
import os
import shutil
import sys
from pathlib import Path

import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import tiepoint
import training
from checks import assert_same, weights
from models import from_pretrained, logits, tiny
from ranks import in_processes
from tiepoint._core import versions as _versions
from tiepoint.transformers import Trainer, TrainerMixin
from trainers import At, Stop, names, stopped, trained, trainer


@pytest.fixture(scope="module")
def never_stopped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return trained(trainer(folder, kind=transformers.Trainer, save_strategy="no"))


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_stopped_run_ends_as_the_stock_trainers_does(
    target, asynchronous, tmp_path, never_stopped
):
    given = {"checkpointer": {"target": target, "asynchronous": asynchronous}}
    stopped(trainer(tmp_path / "out", given=given), 5)
    assert names(target) == ["checkpoint-2", "checkpoint-4"]
    resumed = trainer(tmp_path / "out", seed=1, given=given, save_total_limit=2)
    assert_same(trained(resumed, True), never_stopped)
    assert names(target) == ["checkpoint-6", "checkpoint-8"]
    assert resumed.args.save_total_limit == 2


def test_overlapped_saves_at_every_step_are_prepared_and_exact(folder, never_stopped, monkeypatch):
    calls = []
    for name in ("prepare", "save_async"):
        method = getattr(tiepoint.Checkpointer, name)

        def noting(*given, method=method, **named):
            calls.append((method.__name__, named.get("overlap")))
            return method(*given, **named)

        monkeypatch.setattr(tiepoint.Checkpointer, name, noting)
    given = {"checkpointer": {"overlap": True}}
    assert_same(trained(trainer(folder, given=given, save_steps=1)), never_stopped)
    assert calls == [("prepare", None), *[("save_async", True)] * 8]
    for step in (1, 6):
        resumed = trainer(folder / "again", seed=1, save_strategy="no")
        assert_same(trained(resumed, folder / f"checkpoint-{step}"), never_stopped)


def test_it_resumes_from_a_path_or_a_link_in_another_run(tmp_path, never_stopped):
    stopped(trainer(tmp_path / "a"), 5)
    (tmp_path / "link").symlink_to(tmp_path / "a" / "checkpoint-2")
    for path in (tmp_path / "link", f"{tmp_path}/a/latest", f"{tmp_path}/a/checkpoint-2/"):
        assert_same(trained(trainer(tmp_path / "b", seed=1), path), never_stopped)


def test_it_takes_over_from_the_stock_trainer(folder, never_stopped):
    stopped(trainer(folder, kind=transformers.Trainer), 7)
    # The stock Trainer was killed before it had finished this one.
    (folder / "checkpoint-6" / "trainer_state.json").unlink()
    assert_same(trained(trainer(folder, seed=1, save_total_limit=3), True), never_stopped)
    assert names(folder) == ["checkpoint-6", "checkpoint-8"]
    assert sorted(os.listdir(folder)) == [".tiepoint", *(f"checkpoint-{n}" for n in (4, 6, 8))]


def test_a_file_that_a_callback_put_there_first_is_kept(folder):
    class Early(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                (folder / "checkpoint-2").mkdir()
                (folder / "checkpoint-2" / "ema.pt").write_text("precious")

    trained(trainer(folder, given={"callbacks": [Early()]}, max_steps=2))
    assert (folder / "checkpoint-2" / "ema.pt").read_text() == "precious"
    assert sorted(os.listdir(folder)) == [".tiepoint", "checkpoint-2"]
    assert names(folder) == ["checkpoint-2"]


def test_nothing_to_resume_from_and_damage_are_errors(folder):
    with pytest.raises(ValueError, match="No valid checkpoint"):
        trainer(folder).train(resume_from_checkpoint=True)
    stopped(trainer(folder), 5)
    state = folder / "checkpoint-4" / "trainer_state.json"
    state.write_text(state.read_text().replace('"global_step": 4', '"global_step": 5'))
    with pytest.raises(tiepoint.CorruptionError, match="trainer_state.json"):
        trainer(folder).train(resume_from_checkpoint=True)
    (folder / "checkpoint-4" / "tiepoint.json").unlink()
    with pytest.raises(tiepoint.CorruptionError, match="tiepoint.json"):
        trainer(folder).train(resume_from_checkpoint=True)


def test_the_tokenizer_and_the_state_are_in_the_commit(ckpt, folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    given = {"processing_class": tokenizer, "data_collator": transformers.default_data_collator}
    one = trainer(folder, given=given | {"checkpointer": ckpt}, max_steps=2, logging_steps=1)
    final = trained(one)
    info = ckpt.latest()
    assert info.step == 2 and info.metrics["loss"] == one.state.log_history[1]["loss"]
    assert json.loads(ckpt.read_file(info, "trainer_state.json"))["global_step"] == 2
    assert ckpt.read_file(info, "tokenizer.json")
    assert transformers.AutoTokenizer.from_pretrained(info.path).get_vocab()["b"] == 1
    assert_same(weights(from_pretrained(type(one.model), info.path)), final)
    assert "lm_head.weight" not in safetensors.torch.load_file(f"{info.path}/model.safetensors")


def judged(folder, given, seed=0, **changes):
    """A Trainer whose best step is the fourth."""

    class Judged(Trainer):
        def evaluation_loop(self, *given, **named):
            output = super().evaluation_loop(*given, **named)
            output.metrics["eval_loss"] = abs(self.state.global_step - 4)
            return output

    given = given | {"eval_dataset": training.examples(2)}
    best = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
    return trainer(folder, seed=seed, kind=Judged, given=given, **best, **changes)


@pytest.mark.filterwarnings("ignore:rolled back")
def test_the_best_model_is_the_lines_own_after_a_rollback_is_undone(folder):
    expected = trained(judged(folder, {}, max_steps=4))
    first, retry = tiepoint.open(folder).latest(), judged(folder, {}, max_steps=4)
    retry.add_callback(At(3, lambda: retry.model.lm_head.weight.data.add_(1)))
    trained(retry, f"{folder}/checkpoint-2")
    tiepoint.open(folder).rollback(first)
    assert_same(trained(judged(folder, {}, max_steps=10, save_total_limit=2), True), expected)


def test_a_best_checkpoint_that_was_rescued_outlives_the_next_rescue(folder):
    def make():
        return judged(folder, {"checkpointer": {"rescue": True}}, save_steps=8, save_total_limit=1)

    stopped(make(), 5)
    second = make()
    second.add_callback(Stop(7))
    with pytest.raises(InterruptedError):
        second.train(resume_from_checkpoint=True)
    last = make()
    assert_same(trained(last, True), tiepoint.open(folder).load("checkpoint-4").model)
    assert last.state.best_model_checkpoint == f"{folder}/checkpoint-4"


@pytest.mark.parametrize("asynchronous", [False, True])
def test_the_best_checkpoint_outlives_the_limit_and_a_restart(target, asynchronous, tmp_path):
    given = {"checkpointer": {"target": target, "asynchronous": asynchronous}}
    stopped(judged(tmp_path / "out", given, save_total_limit=1), 7)
    assert names(target) == ["checkpoint-4", "checkpoint-6"]
    with tiepoint.Checkpointer(target) as ckpt:
        ckpt.pin("checkpoint-6")
    resumed = judged(tmp_path / "out", given, seed=1, save_total_limit=1)
    assert_same(trained(resumed, True), tiepoint.open(target).load("checkpoint-4").model)
    assert resumed.state.best_model_checkpoint == f"{target}/checkpoint-4"
    assert names(target) == ["checkpoint-4", "checkpoint-6"]


def test_the_end_of_training_spares_a_pinned_checkpoint_in_the_output_folder(ckpt, folder):
    stopped(judged(folder, {}), 3)
    ckpt.pin("checkpoint-2")
    trained(judged(folder, {}, save_total_limit=1), True)
    assert names(folder) == ["checkpoint-2", "checkpoint-4"]


class WithAGap(tiepoint.Checkpointer):
    """Its asynchronous saves fail after the call has returned."""

    def save_async(self, *given, extra, **named):
        gap = tiepoint.Shard(torch.zeros(1), (2,), (0,))
        return super().save_async(*given, extra=extra | {"gap": gap}, **named)


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_failed_asynchronous_save_is_raised_and_deletes_nothing(folder, is_caught):
    stopped(trainer(folder), 5)
    with WithAGap(folder) as ckpt:

        def fails(call):
            with pytest.raises(tiepoint.LayoutError, match="'checkpoint-6' failed.*gap"):
                call()

        given = {"checkpointer": {"target": ckpt, "asynchronous": True}}
        one = trainer(folder, given=given, max_steps=6, save_total_limit=1)
        if is_caught:
            catching = transformers.TrainerCallback()
            catching.on_epoch_end = lambda *_, **__: fails(ckpt.wait)
            one.add_callback(catching)
            one.train(True)
        else:
            fails(lambda: one.train(True))
    assert names(folder) == ["checkpoint-2", "checkpoint-4"]


def test_save_only_model_resumes_with_a_warning(folder):
    stopped(trainer(folder, save_only_model=True), 3)
    assert not (folder / "checkpoint-2" / "state" / "tensors.safetensors").exists()
    resumed = trainer(folder, seed=1, learning_rate=0.0, max_steps=3)
    with pytest.warns(tiepoint.CheckpointWarning, match="starts afresh"):
        assert_same(trained(resumed, True), tiepoint.open(folder).load("checkpoint-2").model)


@pytest.mark.parametrize("kind", ["gpt2", "module", "parameter"])
def test_save_model_replaces_the_weights_and_keeps_all_else(folder, kind):
    one = trainer(folder, kind, max_steps=2)
    final = trained(one)
    for name in ("notes.txt", "model-00001-of-00002.safetensors", "model.safetensors.index.json"):
        (folder / name).write_text("old")
    one.save_model()
    assert_same(weights(type(one.model).from_pretrained(folder)), final)
    left = {".tiepoint", "checkpoint-2", "config.json", "model.safetensors", "notes.txt"}
    assert set(os.listdir(folder)) - {"generation_config.json"} == left | {"training_args.bin"}
    with pytest.raises(tiepoint.UsageError, match="is a checkpoint"):
        one.save_model(folder / "checkpoint-2")


def test_an_adapter_resumes_and_opens_in_peft(tmp_path):
    def adapted(seed):
        base = tiny("llama")
        torch.manual_seed(seed)
        return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"]))

    straight = trainer(tmp_path / "a", adapted(0))
    final = trained(straight)
    stopped(trainer(tmp_path / "b", adapted(0)), 5)
    resumed = trainer(tmp_path / "b", adapted(1))
    assert_same(trained(resumed, True), final)
    resumed.save_model()
    for folder in (tmp_path / "b", tmp_path / "b" / "checkpoint-8"):
        opened = peft.PeftModel.from_pretrained(tiny("llama"), folder)
        assert_same(weights(opened), final)
        torch.testing.assert_close(logits(opened), logits(straight.model.eval()))


def test_the_mixin_serves_another_trainer_and_must_come_first(folder):
    class Mine(TrainerMixin, transformers.Seq2SeqTrainer):
        pass

    settings = {"max_steps": 1, "use_cpu": True, "report_to": []}
    arguments = transformers.Seq2SeqTrainingArguments(str(folder), **settings)
    model = tiny("t5", decoder_start_token_id=0)
    Mine(model, arguments, train_dataset=training.examples()).train()
    assert_same(weights(from_pretrained(type(model), folder / "checkpoint-1")), weights(model))
    with pytest.raises(tiepoint.UsageError, match="must come before"):
        type("Wrong", (transformers.Trainer, TrainerMixin), {})


@pytest.mark.parametrize("version", ["4.56.2", "6.0.0.dev0"])
def test_another_release_is_refused_by_name(version):
    library = type("Module", (), {"__name__": "transformers", "__version__": version})()
    with pytest.raises(tiepoint.UsageError, match=f"transformers {version}; .* from 4.57"):
        _versions.require(library)


def test_the_checkpointer_refuses_a_model_of_another_release(ckpt, monkeypatch):
    model = torch.nn.Sequential(tiny("gpt2"))
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.56.2")
    with pytest.raises(tiepoint.UsageError, match="transformers 4.56.2"):
        ckpt.save("a", model)
    ckpt.save("a", model.state_dict())


def sharded_run(folder, resume):
    training.as_launched()
    training.allow_fsdp_on_the_cpu()
    os.environ["FSDP_VERSION"] = "2"
    sharding = {"fsdp": "full_shard", "fsdp_config": {"version": 2}}
    given = {"checkpointer": {"asynchronous": True}}
    one = judged(folder, given, seed=int(resume), save_total_limit=2, **sharding)
    final = trained(one, resume)
    assert {type(parameter).__name__ for parameter in one.model.parameters()} == {"DTensor"}
    one.save_model(Path(folder, "best"))
    return final


def test_fsdp2_resumes_and_ends_on_the_best_model(tmp_path):
    best, _ = in_processes(2, sharded_run, tmp_path / "a", False)
    assert names(tmp_path / "a") == ["checkpoint-4", "checkpoint-8"]
    assert_same(weights(from_pretrained(transformers.GPT2LMHeadModel, tmp_path / "a/best")), best)
    shutil.copytree(tmp_path / "a" / "checkpoint-4", tmp_path / "b" / "checkpoint-4")
    assert_same(in_processes(2, sharded_run, tmp_path / "b", True)[0], best)
    first, second = (tiepoint.open(tmp_path / run).load("checkpoint-8").model for run in "ab")
    assert_same(second, first)
