"""Small models of any transformers class, and what save_pretrained makes of them."""

import re
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto import modeling_auto

# The first pattern that fits a config's field gives its value.
_SIZES = {
    r"(^|_)vocab_size$": 64,
    r"(num|n)_(hidden_|encoder_|decoder_)?layers?$|^(en|de)coder_layers$|^depth$": 2,
    r"groups?$|experts_per_tok$|moe_k$|top_?k$|shared_experts$|first_k_dense": 1,
    r"experts$": 4,
    r"heads?$": 2,
    r"head_dim$|lora_rank$|^d_kv$": 16,
    r"intermediate_size|ffn_(dim|hidden_size)$|^d_ff$|feedforward|mlp_dim$": 24,
    r"hidden_(size|dim)$|^d_model$|embed_dim$|^n_embd$|projection_dim$": 32,
    r"max_position_embeddings$": 64,
}


def _shrunk(fields):
    result, layers = {}, fields.get("num_hidden_layers")
    for key, value in fields.items():
        size = next((n for pattern, n in _SIZES.items() if re.search(pattern, str(key))), None)
        if isinstance(value, dict):
            value = _shrunk(value)
        elif type(value) is int and size:
            value = min(value, size)
        elif type(value) is int and re.search(r"(pad|bos|eos)_token_id$", str(key)):
            value = min(value, 2)
        elif isinstance(value, (list, tuple)) and len(value) == layers:
            value = [value[0], value[-1]]
        result[key] = value
    return result


def class_of(key):
    """For a class's name or a model type, as transformers' table of conversions has them."""
    tables = (
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        modeling_auto.MODEL_FOR_OBJECT_DETECTION_MAPPING_NAMES,
        modeling_auto.MODEL_MAPPING_NAMES,
    )
    name = next((table[key] for table in tables if key in table), key)
    return getattr(transformers, name if isinstance(name, str) else name[0])


def small_config(kind):
    return kind.config_class.from_dict(_shrunk(kind.config_class().to_dict()))


def small(key, seed=0, config=None):
    kind = class_of(key)
    with torch.device("meta"):
        model = kind(config or small_config(kind))
    ties = {}
    torch.manual_seed(seed)
    for module in model.modules():
        for holder in (module._parameters, module._buffers):
            for name, old in holder.items():
                if old is not None:
                    new = torch.randn(old.shape).mul_(10).to(old.dtype)
                    if isinstance(old, torch.nn.Parameter):
                        new = torch.nn.Parameter(new, old.requires_grad)
                    holder[name] = ties.setdefault(id(old), (old, new))[1]
    return model.eval()


def in_folder(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def by_save_pretrained(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return {name: tensor.clone() for name, tensor in in_folder(folder).items()}
