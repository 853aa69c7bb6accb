import resource

import torch

PERIOD = 251


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def test_a_tensor_of_more_than_four_billion_elements_round_trips_in_bounded_memory(ckpt):
    tensor = torch.empty(2**32 + 5, dtype=torch.uint8)
    # A period that divides no power of two shows an offset that has wrapped around.
    pattern = torch.arange(PERIOD, dtype=torch.uint8).repeat(1 << 16)
    for chunk in tensor.split(len(pattern)):
        chunk.copy_(pattern[: len(chunk)])
    before = peak_bytes()
    ckpt.save("a", {"huge": tensor})
    ckpt.load("a", {"huge": tensor.zero_()})
    # This process is the writer too, with its default budget of 256 MiB.
    assert peak_bytes() - before < (256 + 128) << 20
    assert all(chunk.equal(pattern[: len(chunk)]) for chunk in tensor.split(len(pattern)))
    ckpt.delete("a")
