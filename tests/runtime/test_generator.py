import numpy as np
import pytest

from basalt_npu import runtime as rt
from basalt_npu.runtime import Tensor, _native
from support import runtime_reference as reference


def mask(dropped):
    return "".join(str(int(value != 0)) for value in dropped.data())


@pytest.mark.parametrize(
    ("seeds", "want"),
    [
        ((42, 43), [-1.0, 0.3753332, -0.87458074, 0.72996485]),
        ((0, 1, 2**64), [-1.0, -0.87499225, 0.21186876, 0.9166552]),
        ((-1, 2**64 - 1), [-1.0, -0.87500775, -0.9448924, -0.60865355]),
        ((reference.GOLDEN,), [0.71958816, -0.21139741, -0.03882432, -0.62210023]),
        ((2 * reference.GOLDEN,), [0.43917644, 0.71782255, -0.13216865, -0.9615948]),
    ],
)
def test_random_matches_the_vectors(seeds, want):
    for seed in seeds:
        np.testing.assert_array_equal(Tensor.random(4, seed).data(), np.float32(want))


def test_linear_matches_the_vectors():
    want = np.float32([-1.2247449, -0.4589282, 0.1792943, 0.5935563])
    np.testing.assert_array_equal(rt.Linear(2, 2, seed=0).weight.data(), want)
    with rt.Basalt() as basalt:
        want = np.float32([0.88131195, 0.35386926, 0.40495005, 0.20601481])
        np.testing.assert_array_equal(basalt.linear(2, 2).weight.data(), want)


def test_dropout_matches_the_vectors():
    ones = Tensor.of(np.ones(16))
    assert (
        mask(ones.dropout(0.5, True, 7)) == mask(ones.dropout(0.5, True, 6)) == "0010010110111101"
    )
    assert mask(ones.dropout(0.5, True, 8)) == "0100011101110111"
    java = rt.Dropout(0.5, seed_step=1)
    want = ["1000011111000011", "1000110010010000", "1000110010010000"]
    assert [mask(java(ones)) for _ in range(3)] == want


def test_a_seed_step_of_two_repeats_no_mask():
    ones, dropout = Tensor.of(np.ones(16)), rt.Dropout(0.5, seed_step=2)
    masks = [mask(dropout(ones)) for _ in range(6)]
    assert masks[:2] == ["1000011111000011", "1000110010010000"]
    assert len(set(masks)) == 6


def test_javas_dropout_advances_in_eval_mode_too():
    ones, dropout = Tensor.of(np.ones(16)), rt.Dropout(0.5, seed=6, seed_step=2)
    assert mask(dropout.eval()(ones)) == "1" * 16
    assert mask(dropout.train()(ones)) == "0100011101110111"


@pytest.fixture(scope="module")
def stream():
    return reference.draws(12345, 140_001)


@pytest.mark.parametrize("threads", [1, 2, 3, 4])
@pytest.mark.parametrize("count", [0, 1, 4095, 4096, 4097, 65_536, 140_001])
def test_lanes_and_threads_give_the_plain_stream(stream, count, threads):
    padded = np.full(count + 1, 7, np.float32)
    _native.uniform(padded[:count], 12345, 0.3, threads)
    np.testing.assert_array_equal(padded[:count], (2 * stream[:count] - 1) * np.float32(0.3))
    _native.dropout_mask(padded[:count], 12345, 0.1, threads)
    kept = np.float32(1) / (np.float32(1) - np.float32(0.1))
    np.testing.assert_array_equal(padded[:count], (stream[:count] >= np.float32(0.1)) * kept)
    assert padded[count] == 7


def test_an_element_is_kept_when_its_draw_equals_the_probability(stream):
    assert Tensor.of([1, 1]).dropout(float(stream[1]), True, 12345).data()[1] != 0


def test_native_code_refuses_what_it_cannot_fill():
    frozen = np.zeros(4, np.float32)
    frozen.flags.writeable = False
    for out in (np.zeros(4), np.zeros(8, np.float32)[::2]):
        with pytest.raises(TypeError):
            _native.uniform(out, 1, 1.0, 1)
    with pytest.raises(ValueError, match="writeable"):
        _native.uniform(frozen, 1, 1.0, 1)
    with pytest.raises(ValueError, match="threads must be at least 1, got 0"):
        _native.uniform(np.zeros(4, np.float32), 1, 1.0, 0)


def attention_weights(seed, prefix=""):
    offsets = {"query": 101, "key": 211, "value": 307, "output": 401}
    return {
        f"{prefix}{name}.weight": ((4, 4), seed + offset + 17 * 4 + 4, (6 / 8) ** 0.5)
        for name, offset in offsets.items()
    }


@pytest.mark.parametrize(
    ("make", "weights"),
    [
        (lambda: rt.Linear(3, 5, seed=9), {"weight": ((3, 5), 9 + 51 + 5, (6 / 8) ** 0.5)}),
        (lambda: rt.Embedding(7, 3, seed=-9), {"weight": ((7, 3), -9 + 287 + 3, 3**-0.5)}),
        (
            lambda: rt.Conv2d(4, 6, (3, 2), groups=2, seed=9),
            {"weight": ((6, 2, 3, 2), 9 + 124 + 6, (6 / (12 + 18)) ** 0.5)},
        ),
        (
            lambda: rt.DepthwiseSeparableConv2d(2, 5, 3, seed=9),
            {
                "depthwise.weight": ((2, 1, 3, 3), 9 + 17 + 62 + 2, (6 / 18) ** 0.5),
                "pointwise.weight": ((5, 2, 1, 1), 9 + 53 + 62 + 5, (6 / 7) ** 0.5),
            },
        ),
        (lambda: rt.SelfAttention(4, seed=9), attention_weights(9)),
        (lambda: rt.MultiheadAttention(4, 2, seed=9), attention_weights(9)),
        (
            lambda: rt.TransformerBlock(4, 6, seed=9),
            {
                **attention_weights(9 + 11, "attention."),
                "ffn1.weight": ((4, 6), 9 + 23 + 68 + 6, 0.6**0.5),
                "ffn2.weight": ((6, 4), 9 + 37 + 102 + 4, 0.6**0.5),
            },
        ),
    ],
)
def test_initial_values_are_the_specified_ones(make, weights):
    tensors = dict(make().named_parameters())
    for name, recipe in weights.items():
        np.testing.assert_array_equal(tensors.pop(name).numpy(), reference.uniform(*recipe), name)
    for name, tensor in tensors.items():
        assert set(tensor.data()) == {1 if name.endswith("gamma") else 0}, name


def test_factories_share_one_seed_counter():
    with rt.Basalt() as basalt:
        basalt.randn(1)
        made = [basalt.conv2d(2, 4, 3, 2, 1), basalt.depthwise_separable_conv2d(2, 3, 3, 2, 1)]
        twins = [
            rt.Conv2d(2, 4, 3, stride=2, padding=1, seed=2 * reference.GOLDEN),
            rt.DepthwiseSeparableConv2d(2, 3, 3, stride=2, padding=1, seed=3 * reference.GOLDEN),
        ]
        images = basalt.randn(1, 2, 5, 5)
        for module, twin in zip(made, twins, strict=True):
            np.testing.assert_array_equal(module(images).numpy(), twin(images).numpy())


def test_randn_is_normal_and_repeats_between_contexts():
    with rt.Basalt() as basalt:
        first, second = basalt.randn(100, 200).data(), basalt.randn(100, 200).data()
    with rt.Basalt() as basalt:
        np.testing.assert_array_equal(basalt.randn(100, 200).data(), first)
    assert not np.array_equal(first, second)
    assert np.mean(np.abs(first) > 1.96) == pytest.approx(0.05, abs=0.005)
    assert (first.mean(), first.std()) == pytest.approx((0, 1), abs=0.03)
