"""What the stock Trainer keeps, ours keeps too."""

import inspect
import warnings
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import tiepoint
import training
from checks import assert_same, weights
from differential import compare
from models import VOCABULARY, logits, tiny
from ranks import command, in_processes
from tiepoint.transformers import Trainer, TrainerMixin
from trainers import names, stopped, trained, trainer

pytestmark = pytest.mark.usefixtures("forget_the_accelerator")


def lora(**changes):
    return peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **changes)


def resized(base_folder, seed):
    base = transformers.AutoModelForCausalLM.from_pretrained(base_folder)
    torch.manual_seed(seed)
    base.resize_token_embeddings(VOCABULARY + 4, mean_resizing=False)
    return base


def test_lora_keeps_the_rows_of_added_tokens(ckpt, folder, tmp_path):
    tiny("llama", tie_word_embeddings=False).save_pretrained(base := tmp_path / "base")
    model = peft.get_peft_model(resized(base, 1), lora()).eval()
    opened = peft.PeftModel.from_pretrained(resized(base, 2), ckpt.save("ours", model).path)
    assert_same(logits(opened), logits(model))

    with warnings.catch_warnings(action="ignore"):
        model.save_pretrained(tmp_path / "stock")
    command("tiepoint", "import", tmp_path / "stock", folder / "imported")
    for name in ("ours", "imported"):
        other = peft.get_peft_model(resized(base, 3), lora()).eval()
        ckpt.load(name, other)
        assert_same(logits(other), logits(model))


def two_adapters(first="default", seed=0):
    torch.manual_seed(0)
    base = tiny("llama")
    torch.manual_seed(seed)
    model = peft.get_peft_model(base, lora(), adapter_name=first)
    model.add_adapter("second", lora())
    adapters = [parameter for name, parameter in model.named_parameters() if "lora_" in name]
    return model, torch.optim.AdamW(adapters, lr=0.1)


def train_in_turn(model, optimizer):
    for adapter in model.peft_config:
        model.set_adapter(adapter)
        model(input_ids=torch.tensor([[3, 4, 5]])).logits.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("first", ["default", "first"])
@pytest.mark.parametrize("part", ["", "policy"])
def test_two_adapters_that_are_trained_in_turn_both_resume(ckpt, first, part):
    def given(model, optimizer):
        return (
            {"parts": {part: (model, optimizer)}}
            if part
            else {"model": model, "optimizer": optimizer}
        )

    original, resumed = two_adapters(first), two_adapters(first, seed=1)
    train_in_turn(*original)
    info = ckpt.save("a", **given(*original))
    if not part:
        opened = peft.PeftModel.from_pretrained(tiny("llama"), Path(info.path, "second"))
        assert_same(logits(opened), logits(original[0].eval()))
    ckpt.load("a", **given(*resumed))
    train_in_turn(*original)
    train_in_turn(*resumed)
    assert_same(weights(resumed[0]), weights(original[0]))


def test_an_adapter_that_the_checkpoint_lacks_is_named(ckpt):
    ckpt.save("a", peft.get_peft_model(tiny("llama"), lora()))
    with pytest.warns(tiepoint.CheckpointWarning, match="lacks the adapters 'second'"):
        ckpt.load("a", two_adapters()[0])


def test_the_statistics_of_a_frozen_base_resume(ckpt):
    def build():
        torch.manual_seed(0)
        base = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        return peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"]))

    model, resumed = build(), build()
    model(torch.rand(4, 3))
    ckpt.save("a", model)
    ckpt.load("a", resumed)
    assert_same(weights(resumed), weights(model))


class WithNotes(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        Path(output_dir, "tokens.txt").write_text("notes")


class WithOwnWeights(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        half = {"embedding": self.model.get_input_embeddings().weight.detach().half()}
        save_file(half, Path(output_dir, "model.safetensors"))


class WithTrainedLoss(transformers.Trainer):
    def create_optimizer(self, *_):
        self.scale = nn.Parameter(torch.ones(()))
        self.optimizer = torch.optim.AdamW([*self.model.parameters(), self.scale], lr=0.01)

    def compute_loss(self, model, inputs, **_):
        self.scale.grad = None  # The Trainer clears only the gradients of the model.
        return (model(**inputs).loss - self.scale).square()


@pytest.mark.parametrize("stock", [WithNotes, WithOwnWeights, WithTrainedLoss])
def test_a_subclass_saves_its_own_way_and_resumes(tmp_path, stock):
    ours, _ = compare(tmp_path, lambda kind, folder: trainer(folder, kind=kind, max_steps=4), stock)
    held = tiepoint.open(ours.parent).load(ours.name).model
    assert ("transformer.wte.weight" in held) and not list(ours.parent.glob(".tiepoint-*"))


class Plain(nn.Module):
    """No model of transformers. With a tie, the stock Trainer cannot write it."""

    def __init__(self, *, is_tied):
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, 4), nn.Linear(4, VOCABULARY)
        if is_tied:
            self.head.weight = self.embedding.weight

    def forward(self, input_ids, labels):
        return {"loss": self.head(self.embedding(input_ids)).square().mean()}


class WithItsHeadAlone(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        Path(output_dir).mkdir(parents=True, exist_ok=True)
        torch.save(self.model.head.state_dict(), Path(output_dir, "head.pt"))


@pytest.mark.parametrize(
    "stock, is_tied, files",
    [
        (WithItsHeadAlone, False, {"head.pt"}),
        (WithNotes, True, {"tokens.txt", "model.safetensors", "training_args.bin"}),
    ],
)
def test_a_subclasss_files_are_kept_where_it_writes_no_weights(folder, stock, is_tied, files):
    kind = type("Ours", (TrainerMixin, stock), {})
    one = trainer(folder, model := Plain(is_tied=is_tied), kind=kind, max_steps=2)
    one.train()
    one.save_model(folder / "final")
    assert {path.name for path in (folder / "final").iterdir()} == files
    assert files - {"training_args.bin"} <= {p.name for p in (folder / "checkpoint-2").iterdir()}
    tiepoint.open(folder).load("checkpoint-2", fresh := Plain(is_tied=is_tied))
    assert_same(weights(fresh), weights(model))


@pytest.mark.parametrize("method", ["_save", "save_model", "_save_optimizer_and_scheduler"])
def test_a_subclass_may_write_beside_the_checkpoint(tmp_path, method):
    def write(self, output_dir, *given, **named):
        if "optimizer" not in method:
            getattr(super(type(self), self), method)(output_dir, *given, **named)
        (beside := Path(output_dir).with_name("projectors")).mkdir(exist_ok=True)
        (beside / f"{Path(output_dir).name}.txt").write_text(str(self.state.global_step))

    for base in (transformers.Trainer, Trainer):
        folder = tmp_path / base.__module__
        trainer(folder, kind=type("Own", (base,), {method: write}), max_steps=4).train()
        found = {path.name: path.read_text() for path in (folder / "projectors").iterdir()}
        assert found == {"checkpoint-2.txt": "2", "checkpoint-4.txt": "4"}


class WithEachRanksNotes(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        Path(output_dir, f"rank-{self.args.process_index}.txt").write_text("notes")


def train_with_notes(folder):
    training.as_launched()
    (one := trainer(folder, kind=WithEachRanksNotes, max_steps=2)).train()
    one.save_model(folder / "final")


def test_a_subclass_may_write_on_each_rank(folder):
    in_processes(2, train_with_notes, folder)
    # Earlier releases of transformers call _save on the first rank alone.
    is_on_all = "should_save" in inspect.getsource(inspect.unwrap(transformers.Trainer._save))
    for saved in (folder / "checkpoint-2", folder / "final"):
        assert len(list(saved.glob("rank-*.txt"))) == 1 + is_on_all
    assert not list(folder.rglob(".tiepoint-*"))


def test_a_model_with_other_tensors_resumes_only_on_request(folder):
    stopped(trainer(folder), 3)
    model = training.build("gpt2", 0)
    model.register_buffer("added", torch.ones(1))
    with pytest.raises(tiepoint.LayoutError, match="'added'.*checkpointer=.*strict"):
        trainer(folder, model).train(True)
    lenient = trainer(folder, model, given={"checkpointer": {"strict": False}}, max_steps=4)
    assert lenient.train(True).global_step == 4
    assert {state["step"].item() for state in lenient.optimizer.state.values()} == {4}


def keeping_a_count(saver, loader):
    """A stock Trainer whose loss depends on a count, which these two of its methods keep."""

    class Counting(transformers.Trainer):
        count = 0

        def compute_loss(self, model, inputs, **_):
            self.count += 1
            return (model(**inputs).loss - self.count).square()

        def write(self, folder):
            Path(folder, "count.txt").write_text(str(self.count))

        def read(self, folder):
            if folder and Path(folder, "count.txt").exists():
                self.count = int(Path(folder, "count.txt").read_text())

    class Keeping(Counting):
        if saver == "checkpoint":

            def _save_checkpoint(self, *given):
                super()._save_checkpoint(*given)
                self.write(f"{self.args.output_dir}/checkpoint-{self.state.global_step}")

        else:

            def _save_optimizer_and_scheduler(self, folder):
                super()._save_optimizer_and_scheduler(folder)
                self.write(folder)

        if loader == "model":

            def _load_from_checkpoint(self, folder):
                super()._load_from_checkpoint(folder)
                self.read(folder)

        else:

            def _load_optimizer_and_scheduler(self, folder):
                super()._load_optimizer_and_scheduler(folder)
                self.read(folder)

    return Keeping


@pytest.mark.parametrize("methods", [("checkpoint", "model"), ("optimizer", "optimizer")])
def test_a_subclass_keeps_state_of_its_own(tmp_path, methods):
    def make(kind, folder):
        is_ours = issubclass(kind, TrainerMixin)
        given = {"checkpointer": {"asynchronous": True}} if is_ours else {}
        return trainer(folder, kind=kind, given=given, max_steps=4)

    compare(tmp_path, make, keeping_a_count(*methods))


def test_a_subclasss_failure_to_save_is_raised(folder):
    class Failing(Trainer):
        def _save(self, *_, **__):
            raise RuntimeError("its own fault")

    with pytest.raises(RuntimeError, match="its own fault"):
        trainer(folder, kind=Failing).save_model()


def prompted(seed):
    base = tiny("llama")
    torch.manual_seed(seed)
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(base, config)


def test_a_stock_prompt_tuning_run_resumes_also_after_an_import(target, tmp_path):
    expected = trained(trainer(tmp_path / "stock", prompted(0), kind=transformers.Trainer))
    stock = tmp_path / "stock/checkpoint-4"
    command("tiepoint", "import", stock, f"{target}/imported")
    for source in (stock, f"{target}/imported"):
        resumed = trainer(tmp_path / "ours", prompted(1), save_strategy="no")
        assert_same(trained(resumed, source), expected)

    (stock / "optimizer.pt").unlink()  # An import leaves a large one out.
    command("tiepoint", "import", stock, f"{target}/without")
    with pytest.raises(tiepoint.UsageError, match="resume from the stock folder itself"):
        trainer(tmp_path / "ours", prompted(1)).train(f"{target}/without")


def test_the_stock_trainer_fails_by_name_on_our_checkpoint(folder):
    stopped(trainer(folder), 3)
    with pytest.raises(ValueError, match="(?s)is a Tiepoint checkpoint.*BackToStock") as caught:
        trainer(folder, kind=transformers.Trainer).train(resume_from_checkpoint=True)
    assert "weights_only" not in str(caught.value)


def test_the_way_back_to_the_stock_trainer(folder, tmp_path):
    class BackToStock(Trainer):
        _save_checkpoint = transformers.Trainer._save_checkpoint

    expected = trained(trainer(tmp_path / "unbroken", kind=transformers.Trainer))
    stopped(trainer(folder), 3)
    trainer(tmp_path / "stock", kind=BackToStock).train(str(folder / "checkpoint-2"))
    stock = trainer(tmp_path / "stock", kind=transformers.Trainer)
    assert_same(trained(stock, str(tmp_path / "stock/checkpoint-4")), expected)


class OnSave(transformers.TrainerCallback):
    def __init__(self, function):
        self.function = function

    def on_save(self, args, state, control, model, **_):
        self.function(model, Path(args.output_dir, f"checkpoint-{state.global_step}"))


def test_on_save_sees_an_asynchronous_commit(folder):
    seen = []
    callback = OnSave(lambda _, path: seen.append((path / "tiepoint.json").exists()))
    given = {"callbacks": [callback], "checkpointer": {"asynchronous": True}}
    trained(trainer(folder, given=given))
    assert seen == [True] * 4


def test_a_run_stays_resumable_if_on_save_writes_the_model_into_it(folder, tmp_path):
    expected = trained(trainer(tmp_path / "unbroken"))

    def overwrite(model, path):
        model.save_pretrained(path, max_shard_size="1KB")
        (path / "config.json").write_text("{}")
        (path / "notes.txt").write_text("mine")

    with pytest.warns(tiepoint.CheckpointWarning) as caught:
        stopped(trainer(folder, given={"callbacks": [OnSave(overwrite)]}), 3)
    assert any("on_save rewrote 'config.json'" in str(one.message) for one in caught)
    assert (folder / "checkpoint-2/notes.txt").exists()
    assert_same(trained(trainer(folder, seed=1), True), expected)


def test_what_cannot_be_saved_is_refused_before_the_first_step(folder):
    model = training.build("gpt2", 0)
    model.register_buffer("wide", torch.zeros(2, dtype=torch.complex128))
    one = trainer(folder, model)
    with pytest.raises(tiepoint.LayoutError, match="'wide'"):
        one.train()
    assert one.state.global_step == 0


def test_a_load_that_was_never_asked_for_stops_the_training(folder):
    class Forgetful(Trainer):
        def _load_optimizer_and_scheduler(self, checkpoint):
            pass

    stopped(trainer(folder), 3)
    with pytest.raises(tiepoint.UsageError, match="has not been loaded"):
        trainer(folder, kind=Forgetful, save_strategy="no").train(resume_from_checkpoint=True)
    with pytest.raises(tiepoint.UsageError, match="could not resume"):
        (one := trainer(folder, kind=Forgetful)).train()
    assert one.state.global_step == 0


def test_the_trainer_takes_the_options_of_a_save(folder):
    trained(trainer(folder, given={"checkpointer": {"max_file_size": 4000}}, max_steps=2))
    assert names(folder) == ["checkpoint-2"]
    assert (folder / "checkpoint-2/model.safetensors.index.json").exists()
