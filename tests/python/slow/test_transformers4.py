"""What only transformers 4 can show."""

from pathlib import Path

import torch
import transformers

import tiepoint
from models import from_pretrained, logits

STORED = Path(__file__).parents[2] / "formats/v1-published"


def test_a_mixture_that_was_saved_under_transformers_5_opens():
    assert transformers.__version__.startswith("4.")
    model = from_pretrained(transformers.MixtralForCausalLM, STORED).eval()
    expected = (
        tiepoint.open(STORED.parent).load(STORED.name, extra={"logits": None}).extra["logits"]
    )
    torch.testing.assert_close(logits(model), expected)
