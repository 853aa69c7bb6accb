"""A description that is reused still takes the stream, the clones and the memory of each call."""

from unittest import mock

import pytest
import torch
from on_gpu import COPYING_WAYS, delay_stream, values_in
from torch import nn

from tiepoint._adapters.torch.stages import Stage


def _model():
    model = nn.Linear(256, 256, device="cuda")
    model.register_buffer("cloned", torch.zeros(256, device="cuda"))
    return model, torch.optim.Adam(model.parameters())


@pytest.mark.parametrize("way", COPYING_WAYS)
def test_each_call_saves_what_is_queued_on_its_own_stream(ckpt, folder, way):
    model, optimizer = _model()
    with mock.patch.object(Stage, "__init__", autospec=True, side_effect=Stage.__init__) as calls:
        for number in range(4):
            if number == 3:
                assert calls.call_count == 1
                model.weight.data = torch.empty_like(model.weight)
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                delay_stream()
                for tensor in model.state_dict().values():
                    tensor.fill_(number)
                ckpt.save_async(str(number), model, optimizer=optimizer, overlap="overlap" in way)
                model.cloned.fill_(-1)
            ckpt.wait()
    assert [values_in(folder, str(number)) for number in range(4)] == [{0}, {1}, {2}, {3}]


@pytest.mark.parametrize("way", COPYING_WAYS)
def test_a_model_that_leaves_the_device_frees_its_memory(ckpt, way):
    model, optimizer = _model()
    for name in ("first", "second"):
        ckpt.save_async(name, model, optimizer=optimizer, overlap="overlap" in way)
    ckpt.wait()
    storage = torch.multiprocessing.reductions.StorageWeakRef(model.weight.untyped_storage())
    model.cpu()
    assert storage.expired()
