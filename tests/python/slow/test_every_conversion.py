"""Every entry in transformers' table of conversions, with save_pretrained as the control."""

import pytest
import torch
from transformers import conversion_mapping

import published
import skips
import tiepoint
from checks import assert_same, on_disk, weights
from ranks import on_threads
from tiepoint._core.model import describe

MOST_ELEMENTS = 30_000_000

# The entries that are skipped, by cause.
WITHOUT_A_PUBLIC_CLASS = """
    MaskFormerDetrDecoder MtpModel PPChart2TableModel UnlimitedOcrSamVisionEncoder
    UnlimitedOcrVisionEncoder colqwen2 dots3_note_audio_encoder dots3_note_vision_encoder jev legacy
    mlcd_vision qwen3_omni_moe qwen3_omni_moe_text step3p5_vision tipsv2_dpt xCLIPTextModel
    xCLIPVisionModel
"""
IN_NEED_OF_TIMM_OR_SCIPY = """
    ConditionalDetrForSegmentation ConditionalDetrModel DetrForSegmentation DetrModel
    deformable_detr inkling_mm_model timm_wrapper
"""
BROKEN_OR_LARGE_WHEN_SHRUNK = """
    BeitBackbone BeitForSemanticSegmentation BeitModel Dinov2Backbone Dinov2Model
    Dinov2WithRegistersBackbone Dinov2WithRegistersModel Dots3NoteForConditionalGeneration
    Dots3NoteModel Dots3NoteTextModel Emu3Model MimiModel RfDetrForInstanceSegmentation
    RfDetrForObjectDetection RfDetrModel Sapiens2ForImageMatting Sapiens2ForNormalEstimation
    Sapiens2ForPointmapEstimation Sapiens2ForPoseEstimation Sapiens2ForSemanticSegmentation
    Tipsv2DptForDepthEstimation Tipsv2DptForNormalEstimation Tipsv2DptForSemanticSegmentation
    Tipsv2VisionBackbone Tipsv2VisionModel VibeVoiceAsrModel cohere_asr_v2 cosmos3_edge
    deepseek_ocr2 dinov3_vit dory dots1 emu3 ernie4_5_vl_moe esm gemma3n_text gemma4_unified
    glm5_next glm5_next_text gradium_phonon_tts granitemoehybrid hunyuan_v1_moe hunyuan_vl hy_v4_vl
    hy_v4_vl_text kolibri1_1 lfm2_moe lw_detr mistral_large4 mistral_large4_text molmo2 molmo3
    nemo_speechlm pixio qwen4_exp_text sapiens2 t5gemma2_encoder tipsv2 vibevoice_asr
"""
KEYS = skips.except_for(
    sorted(conversion_mapping._build_checkpoint_conversion_mapping()),
    (WITHOUT_A_PUBLIC_CLASS + IN_NEED_OF_TIMM_OR_SCIPY + BROKEN_OR_LARGE_WHEN_SHRUNK).split(),
    skips.NOT_SMALL,
)


def in_rows(model, ckpt):
    """Threads have no process group for DTensors, so the ranks' rows are described by hand."""
    described, shards = describe(model), {}
    for name, tensor in described.tensors.items():
        if tensor.ndim:
            begin, end = (len(tensor) * r // ckpt.world_size for r in (ckpt.rank, ckpt.rank + 1))
            offset = (begin,) + (0,) * (tensor.ndim - 1)
            shard = tiepoint.Shard(tensor.detach()[begin:end], tensor.shape, offset)
            described.tensors[name] = shards.setdefault(id(tensor), shard)
    return described


@pytest.mark.parametrize("key", KEYS)
def test_two_ranks_write_what_save_pretrained_does_and_three_load_it(key, folder):
    kind = published.class_of(key)
    config = published.small_config(kind)
    with torch.device("meta"):
        elements = sum(tensor.numel() for tensor in kind(config).state_dict().values())
    assert elements <= MOST_ELEMENTS, "it stays large"
    model = published.small(key, config=config)
    expected = published.by_save_pretrained(model)

    def save():
        return on_disk(on_threads(folder, 2, lambda ckpt: ckpt.save("a", in_rows(model, ckpt)))[0])

    if key.startswith("inkling2"):
        # Its head is published with rows of zeros added, which is no move.
        with pytest.warns(tiepoint.CheckpointWarning, match="^'lm_head.weight' are .*new_zeros"):
            stored = save()
        del stored["lm_head.weight"]
        assert len(stored) == len(expected) - 1
        assert_same(stored, {name: expected[name] for name in stored})
    else:
        assert_same(save(), expected)

    saved = weights(model)
    for tensor in model.state_dict().values():
        tensor.zero_()
    on_threads(folder, 3, lambda ckpt: ckpt.load("a", in_rows(model, ckpt).tensors))
    assert_same(weights(model), saved)
