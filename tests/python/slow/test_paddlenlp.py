"""PaddleNLP's Unified Checkpoint: what it saves is imported, and its loader opens exports."""

import json

import paddle
import pytest
from paddle.distributed import fleet
from paddlenlp.trainer import TrainingArguments
from paddlenlp.trainer.unified_checkpoint import UnifiedCheckpointHandler
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

import tiepoint
from paddle_models import (
    VOCABULARY,
    adamw,
    allow_fleet_on_the_cpu,
    exact,
    fill_state,
    launched,
    send_through_files,
    state_by_name,
    train,
)
from programs import differences, refused, run


def llama(seed, dtype="float32", tied=False):
    paddle.seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2}
    config = LlamaConfig(
        vocab_size=VOCABULARY, num_attention_heads=2, tie_word_embeddings=tied, **sizes
    )
    model = LlamaForCausalLM(config)
    if dtype != "float32":
        model = paddle.amp.decorate(model, level="O2", dtype=dtype)
        model.to(dtype=dtype)
    return model, adamw(model, multi_precision=dtype != "float32")


def trained(dtype, tied=False):
    model, optimizer = llama(0, dtype, tied)
    if dtype == "float32":
        train(model, optimizer, range(2))
    else:
        fill_state(optimizer, 0)
    return model, optimizer


def handler(folder, **options):
    arguments = TrainingArguments(str(folder), device="cpu", unified_checkpoint=True, **options)
    return UnifiedCheckpointHandler(arguments)


def save_with_paddlenlp(model, optimizer, folder, **options):
    saver = handler(folder, **options)
    saver.save_unified_checkpoint(model, optimizer, str(folder), str(folder))
    saver.save_unified_optimizer(model, optimizer, str(folder), str(folder))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_what_its_saver_wrote_is_imported_and_resumes(dtype, ckpt, folder, tmp_path):
    model, optimizer = trained(dtype)
    save_with_paddlenlp(model, optimizer, tmp_path / "theirs")
    run("import", tmp_path / "theirs", folder / "imported")
    resumed, fresh = llama(1, dtype)
    ckpt.load("imported", resumed, optimizer=fresh)
    assert exact(resumed) == exact(model)
    assert state_by_name(resumed, fresh) == state_by_name(model, optimizer) != {}
    ckpt.save("ours", model, optimizer=optimizer)
    assert not differences(folder / "imported", folder / "ours")
    run("export", folder / "imported", tmp_path / "again", "--format=paddle")
    assert not differences(tmp_path / "theirs", tmp_path / "again")


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_its_loader_opens_an_export(dtype, tied, ckpt, tmp_path):
    model, optimizer = trained(dtype, tied)
    info, out = ckpt.save("a", model, optimizer=optimizer), str(tmp_path / "out")
    assert len(info.ties) == tied
    run("export", info.path, out, "--format=paddle")
    assert exact(LlamaForCausalLM.from_pretrained(out, dtype=dtype)) == exact(model)

    resumed, fresh = llama(1, dtype, tied)
    loader = handler(tmp_path)
    loader.load_unified_checkpoint(resumed, out)
    fresh.set_state_dict(loader.load_unified_optimizer(resumed, fresh, out))
    assert exact(resumed) == exact(model)
    # The optimizer holds the state aside until its first step, or until it is saved.
    ckpt.save("b", resumed, optimizer=fresh)
    assert state_by_name(resumed, fresh) == state_by_name(model, optimizer)
    if dtype == "float32":
        train(model, optimizer, range(2, 4))
        train(resumed, fresh, range(2, 4))
        assert exact(resumed) == exact(model)


def test_missing_masters_and_a_quantized_optimizer_are_refused(folder, tmp_path):
    source = tmp_path / "theirs"
    save_with_paddlenlp(*trained("bfloat16"), source)
    for path in source.glob("master_weights*"):
        path.unlink()
    assert "the master weights are missing" in refused("import", source, folder / "a")
    index = source / "optimizer.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"ckpt_quant_stage": "O1"}))
    assert "is quantized" in refused("import", source, folder / "a")
    run("import", source / "model.safetensors.index.json", folder / "a", "--format=paddle")
    assert exact(tiepoint.open(folder).load("a").model) == exact(llama(0, "bfloat16")[0])


def save_split(folder):
    allow_fleet_on_the_cpu()
    send_through_files(folder.parent)
    sharding = {"sharding": "stage1", "sharding_parallel_config": "split_param"}
    # split_param insists on these. They do not change a model that no Trainer sees.
    precision = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True}
    saver = handler(folder, sharding_parallel_degree=4, **sharding, **precision)
    model, optimizer = llama(0)
    optimizer = fleet.distributed_optimizer(optimizer)
    train(model, optimizer, range(2))
    saver.save_unified_checkpoint(model, optimizer, str(folder), str(folder))
    saver.save_unified_optimizer(model, optimizer, str(folder), str(folder))


def test_what_four_ranks_wrote_under_split_param_is_imported(ckpt, folder, tmp_path):
    launched(4, save_split, tmp_path / "theirs")
    assert len(list(tmp_path.glob("theirs/optimizer-*-of-00004.safetensors"))) > 1
    run("import", tmp_path / "theirs", folder / "a")
    (model, optimizer), (resumed, fresh) = trained("float32"), llama(1)
    ckpt.load("a", resumed, optimizer=fresh)
    assert exact(resumed) == exact(model)
    assert state_by_name(resumed, fresh) == state_by_name(model, optimizer)
