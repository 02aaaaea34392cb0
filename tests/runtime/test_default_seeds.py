"""Layers without a seed differ, and dropout's masks are independent and fair for any seed."""

import subprocess
import sys

import numpy as np
import pytest

from basalt_npu import runtime as rt
from basalt_npu.runtime import Tensor
from basalt_npu.runtime._random import split_mix


def test_split_mix_gives_the_published_values():
    first = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert [split_mix(1234567, index) for index in range(3)] == first


def largest_correlation(rows):
    return np.abs(np.corrcoef(rows) - np.eye(len(rows))).max()


@pytest.mark.parametrize(
    "make",
    [
        lambda: rt.Linear(32, 32),
        lambda: rt.Embedding(32, 32),
        lambda: rt.Conv2d(16, 16, 2),
        lambda: rt.DepthwiseSeparableConv2d(64, 16, 4),
        lambda: rt.SelfAttention(32),
        lambda: rt.MultiheadAttention(32, 2),
        lambda: rt.TransformerBlock(32, 32),
    ],
)
def test_weights_without_a_seed_are_unrelated_even_across_contexts(make):
    weights = []
    for _ in range(4):
        with rt.Basalt():
            weights += [values for values in make().state_dict().values() if values.size == 1024]
    assert largest_correlation(weights) < 6 / 32  # Six standard deviations.
    assert len({values[0] for values in weights}) == len(weights)


def test_a_program_gets_the_same_weights_and_masks_in_each_run():
    program = (
        "from basalt_npu.runtime import *\n"
        "print(Sequential(Linear(1, 64), Dropout(0.5))(Tensor.of([1])).data().tobytes().hex())"
    )
    runs = [subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) for _ in "ab"]
    first, second = (run.communicate()[0] for run in runs)
    assert first == second
    assert len(first) > 8 * 64


def masks(dropout, calls, size):
    ones = Tensor.of(np.ones(size))
    return np.array([dropout(ones).data() == 0 for _ in range(calls)])


@pytest.mark.parametrize("seed", [None, 0, 1, 42, -1, 2**32, 0x9E3779B97F4A7C15])
def test_each_element_is_dropped_fairly_and_independently_of_earlier_calls(seed):
    dropped = masks(rt.Dropout(0.3, seed=seed), 1602, 16)
    assert np.abs(dropped.mean(axis=0) - 0.3).max() < 6 * (0.3 * 0.7 / 1600) ** 0.5
    assert largest_correlation(np.hstack([dropped[:-2], dropped[1:-1], dropped[2:]]).T) < 6 / 40


def test_no_mask_of_one_dropout_resembles_any_of_another():
    seeds = [None, None, 0, 1, 2, 3, 0x9E3779B97F4A7C15]
    dropouts = [rt.Dropout(0.5, seed=seed) for seed in seeds]
    for seed in (None, 1000, 1001):
        block = rt.TransformerBlock(1, 1, dropout_probability=0.5, seed=seed)
        dropouts += [block.dropout, block.attention.dropout]
    assert largest_correlation(np.vstack([masks(one, 4, 1600) for one in dropouts])) < 6 / 40


def test_a_seed_decides_the_masks_whatever_is_evaluated_in_between():
    plain, evaluated = rt.Dropout(0.5, seed=3), rt.Dropout(0.5, seed=3)
    for count in (1, 2, 3):
        assert not masks(evaluated.eval(), count, 64).any()
        np.testing.assert_array_equal(masks(evaluated.train(), 2, 64), masks(plain, 2, 64))


def test_a_seed_step_alone_gives_javas_default_block():
    options = {"dropout_probability": 0.5, "seed_step": 1}
    blocks = rt.TransformerBlock(4, 4, **options), rt.TransformerBlock(4, 4, seed=0, **options)
    np.testing.assert_array_equal(*(block(Tensor.random((2, 3, 4), 5)) for block in blocks))
