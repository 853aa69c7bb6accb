"""Small models that the tests share. None is downloaded."""

import tokenizers
import torch
import transformers
from torch import nn

VOCABULARY = 37


class Tied(nn.Module):
    """Sizes that divide unevenly, a head tied to the embedding, and a parameter that is unused."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(VOCABULARY, 6)
        self.up = nn.Linear(6, 10)
        self.down = nn.Linear(10, 6)
        self.norm = nn.LayerNorm(6)
        self.gain = nn.Parameter(torch.rand(1))
        self.unused = nn.Parameter(torch.rand(5, 3))
        self.head = nn.Linear(6, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.embed(tokens)
        return self.head(self.norm(hidden + self.down(self.up(hidden).relu())) * self.gain)


def tokens(seed):
    return torch.randint(3, VOCABULARY, (2, 5), generator=torch.Generator().manual_seed(seed))


def train(model, optimizer, steps, seed=0):
    for step in steps:
        batch = tokens(100 * seed + step)
        logits = model(batch)
        logits = getattr(logits, "logits", logits)
        nn.functional.cross_entropy(logits.flatten(0, 1), batch.roll(1).flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


_DECODER = {
    "hidden_size": 16,
    "intermediate_size": 22,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
_FAMILIES = {
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16}),
    "llama": ("LlamaForCausalLM", _DECODER | {"tie_word_embeddings": True}),
    "roberta": ("RobertaForMaskedLM", _DECODER | {"max_position_embeddings": 16}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 16, "d_kv": 8, "d_ff": 22, "num_layers": 1, "num_heads": 2},
    ),
    "mixtral": (
        "MixtralForCausalLM",
        _DECODER | {"intermediate_size": 24, "num_local_experts": 3, "num_experts_per_tok": 2},
    ),
}
FAMILIES = list(_FAMILIES)


def tiny(family, seed=0, class_name=None, **changes):
    """A transformers model with random weights, in evaluation mode."""
    default_class, sizes = _FAMILIES[family]
    model_class = getattr(transformers, class_name or default_class)
    ids = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 2}
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**(ids | sizes | changes))).eval()
    # Biases and norms start as constants, which would hide a value that was not loaded.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model


@torch.no_grad()
def logits(model):
    decoder = {"decoder_input_ids": tokens(2)} if model.config.is_encoder_decoder else {}
    return model(input_ids=tokens(1), **decoder).logits


def from_pretrained(model_class, path, **options):
    model, report = model_class.from_pretrained(path, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def tokenizer():
    words = ["<pad>", "<unk>", "</s>", *map(str, range(VOCABULARY - 3))]
    inner = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>")
    )
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, model_max_length=12, **special
    )
