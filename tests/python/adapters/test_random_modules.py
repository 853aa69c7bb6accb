"""Random modules, beside torch.save and load_state_dict. TIEPOINT_TEST_MODULES says how many."""

import os

import torch

import random_modules
from checks import assert_same
from resuming import assert_computes_alike, load_stock, train


def built(seed, values):
    torch.manual_seed(values)
    return random_modules.build(seed)


def test_outputs_and_the_next_step_are_those_after_pytorchs_own_load(ckpt):
    for seed in range(int(os.environ.get("TIEPOINT_TEST_MODULES", "40"))):
        (saved, optimizers), control, fresh = built(seed, 0), built(seed, 1), built(seed, 1)
        train(saved, optimizers, range(2))
        load_stock([saved, *optimizers], [control[0], *control[1]])
        try:
            ckpt.save("a", saved, optimizer=optimizers, overwrite=True)
            ckpt.load("a", fresh[0], optimizer=fresh[1])
            assert_computes_alike(fresh[0], control[0])
            assert_same(train(*fresh, range(2, 3)), train(*control, range(2, 3)))
        except Exception as error:
            raise AssertionError(f"seed {seed}: {saved}") from error
