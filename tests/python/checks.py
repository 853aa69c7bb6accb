"""Comparisons that take no rounding and no change of type for equal."""

from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file


def bits(tensor):
    packed = tensor.detach().cpu().resolve_conj().resolve_neg()
    if "float4" in str(packed.dtype):
        packed = packed.view(torch.uint8)
    flat = packed.clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8).numpy().tobytes()


def assert_same(actual, expected, where="value"):
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert bits(actual) == bits(expected), f"{where} differs"
        return
    assert type(actual) is type(expected), where
    if isinstance(expected, (np.ndarray, np.generic)):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert actual.tobytes() == expected.tobytes(), where
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, (list, tuple)):
        assert len(actual) == len(expected), where
        for index, item in enumerate(expected):
            assert_same(actual[index], item, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert actual.hex() == expected.hex(), where
    else:
        assert actual == expected, where


def weights(module):
    return {name: tensor.detach().cpu().clone() for name, tensor in module.state_dict().items()}


def on_disk(info, subfolder=""):
    """The tensors in a checkpoint's folder, as the safetensors library reads them."""
    files = sorted(Path(info.path, subfolder).glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def numbered(*shape, dtype=torch.float32):
    """A tensor whose elements all differ, and none of which is zero."""
    return torch.arange(1, 1 + torch.Size(shape).numel()).reshape(shape).to(dtype)


def rounded(tensor, dtype):
    """A float64 goes to 16 bits through float32, which only some releases of PyTorch do alone."""
    return (tensor.float() if dtype in (torch.float16, torch.bfloat16) else tensor).to(dtype)
