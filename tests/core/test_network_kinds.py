"""The networks and their layers, against torch in float64."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.nn import functional as F

from support.core_models import Allocations
from support.core_payloads import SEED, Long, pack, training

ACTIVATIONS = [
    lambda x: x,
    F.relu,
    torch.sigmoid,
    torch.tanh,
    lambda x: x.softmax(-1),
    lambda x: F.gelu(x, approximate="tanh"),
    F.silu,
]


def normal(*shape):
    return torch.from_numpy(np.random.default_rng(shape).normal(size=shape))


def arrays(*tensors):
    return pack(*(tensor.detach().numpy() for tensor in tensors))


def recurrent(kind, features, units):
    """A layer of torch, and its payload."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        peer = kind(features, units, batch_first=True, dtype=torch.float64).requires_grad_(False)
    W, U, input_bias, hidden_bias = peer.parameters()
    return peer, pack(units, SEED, features, arrays(W, U, input_bias + hidden_bias))


def attend(x, weights, causal):
    return F.scaled_dot_product_attention(*(x @ w.T for w in weights), is_causal=causal)


@pytest.mark.parametrize(("kind", "twin"), [("LSTM", nn.LSTM), ("VANILLA_RNN", nn.RNN)])
def test_recurrent_layers(kind, twin, stored):
    (peer, payload), x = recurrent(twin, 4, 3), normal(2, 6, 4)
    assert_allclose(stored(kind, payload).forward(x), peer(x)[0], atol=1e-14)


def test_the_gru_resets_before_its_recurrent_weights(stored):
    W, U, b, x = normal(3, 5, 4), normal(3, 5, 5), normal(3, 5), normal(2, 6, 4)
    h, states = torch.zeros(2, 5, dtype=torch.float64), []
    for x_t in x.unbind(1):
        z, r = (torch.sigmoid(F.linear(x_t, W[i], b[i]) + F.linear(h, U[i])) for i in (0, 1))
        h = torch.lerp(torch.tanh(F.linear(x_t, W[2], b[2]) + F.linear(r * h, U[2])), h, z)
        states.append(h)
    model = stored("GRU", 5, SEED, 4, arrays(W, U, b))
    assert_allclose(model.forward(x), torch.stack(states, 1), atol=1e-14)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("batch", "time"), [(3, 5), (7, 300), (1, 2000)])
def test_attention(batch, time, causal, stored):
    weights, x = normal(3, 4, 4), normal(batch, time, 4)
    model = stored("SELF_ATTENTION", 4, SEED, causal, True, arrays(weights))
    with Allocations() as allocations:
        result = model.forward(x)
    assert_allclose(result, attend(x, weights, causal), atol=1e-12)
    assert allocations.peak < 16 << 20  # The scores of the longest sequence take 32 MB.


@pytest.mark.parametrize("pooling", [0, 1])
@pytest.mark.parametrize("activation", range(7))
def test_sequence_network(activation, pooling, stored):
    (lstm, first), (rnn, last) = recurrent(nn.LSTM, 4, 3), recurrent(nn.RNN, 3, 5)
    weights, W, b, x = normal(3, 3, 3), normal(2, 5), normal(2), normal(3, 6, 4)
    layers = pack(3, b"\1", first, b"\4", 3, SEED, True, True, arrays(weights), b"\3", last)
    head = pack(2, activation, SEED, 5, arrays(W, b))
    model = stored("SEQUENCE_NETWORK", layers, pooling, head, training(), np.inf)
    states = rnn(attend(lstm(x)[0], weights, True))[0]
    expected = ACTIVATIONS[activation](F.linear([states[:, -1], states.mean(1)][pooling], W, b))
    assert_allclose(model.predict(x), expected, atol=1e-14)
    assert (model.layers[0].payload, model.layers[2].payload) == (first, last)


@pytest.mark.parametrize(
    ("size", "window", "stride", "padding"),  # Zeros at the left, right, top and bottom.
    [
        ((9, 8), (3, 2), (1, 1), None),
        ((9, 12), (2, 3), (2, 3), None),
        ((9, 8), (3, 2), (1, 1), (0, 1, 1, 1)),
        ((9, 8), (4, 3), (2, 2), (0, 1, 1, 2)),
        ((8, 9), (1, 12), (3, 1), (5, 6, 0, 0)),
        ((130, 120), (5, 5), (1, 1), (2, 2, 2, 2)),
    ],
)
@pytest.mark.parametrize("pool_stride", [(0, 0), (1, 2)])
def test_cnn(size, window, stride, padding, pool_stride, stored):
    x, filters, bias = normal(3, 2, *size), normal(3, 2, *window), normal(3)
    images = F.silu(F.conv2d(F.pad(x, padding or (0, 0)), filters, bias, stride))
    flat = F.max_pool2d(images, (2, 3), pool_stride if any(pool_stride) else None).flatten(1)
    W, b = normal(2, flat.shape[1]), normal(2)
    conv = pack(1, 3, *window, *stride, int(bool(padding)), 6, SEED, 2, arrays(filters, bias))
    dense = pack(4, 2, 0, SEED, flat.shape[1], arrays(W, b))
    model = stored("CNN", training(), 4, conv, 2, 2, 3, *pool_stride, 3, dense)
    assert_allclose(model.predict(x), F.linear(flat, W, b), rtol=1e-11)


def test_images_of_another_size_are_refused(stored):
    model = stored("CNN", training(), 3, 2, 2, 2, 0, 0, 3, 4, 1, 0, SEED, 4, [1] * 5)
    assert model.predict(np.ones((1, 1, 4, 4))) == [[5]]
    with pytest.raises(ValueError, match="the 4 values that it was trained on, got 6"):
        model.predict(np.ones((1, 1, 4, 6)))
    with pytest.raises(ValueError, match=r"as large as its window \(2, 2\), got \(1, 4\)"):
        model.predict(np.ones((1, 1, 1, 4)))


def java_doubles(seed):
    """``java.util.Random.nextDouble``, one step at a time."""
    state = seed ^ 0x5DEECE66D
    while True:
        first = (state * 0x5DEECE66D + 11) % 2**48
        state = (first * 0x5DEECE66D + 11) % 2**48
        yield ((first >> 22 << 27) + (state >> 21)) / 2**53


def drawn(*parts):
    """For each (count, square of the limit), the weights that Java draws from SEED."""
    doubles = java_doubles(SEED)
    return [(2 * next(doubles) - 1) * math.sqrt(limit) for n, limit in parts for _ in range(n)]


def test_the_first_weight_of_seed_42_is_javas(stored):
    first = 0.7275636800328681  # new Random(42).nextDouble()
    model = stored("CNN", training(), 2, 3, 4, 1, 0, Long(42), -1)
    assert model.predict(np.ones((1, 1, 1, 1))) == (2 * first - 1) * math.sqrt(3)


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", 4), ("GRU", 3), ("VANILLA_RNN", 1)])
def test_an_unused_recurrent_layer_draws_its_weights_for_any_width(kind, gates, stored):
    model, rows = stored(kind, 3, SEED, -1), 3 * gates
    for width in (2, 5):
        weights = drawn((rows * width, 6 / (width + 3)), (rows * 3, 3 / 3))
        twin, x = stored(kind, 3, SEED, width, weights, [0] * rows), normal(2, 4, width)
        assert_allclose(model.forward(x), twin.forward(x), atol=1e-15)


@pytest.mark.parametrize("units", [4, 220])  # The larger draws in more than one chunk.
def test_unused_attention_draws_its_weights(units, stored):
    weights = torch.tensor(drawn((3 * units**2, 3 / units)), dtype=torch.float64)
    x, model = normal(2, 3, units), stored("SELF_ATTENTION", units, SEED, False, False)
    assert_allclose(model.forward(x), attend(x, weights.view(3, units, units), False), atol=1e-13)


@pytest.mark.parametrize(("activation", "conv_fans", "dense_fans"), [(1, 12, 18), (3, 30, 22)])
def test_an_unused_cnn_draws_its_weights(activation, conv_fans, dense_fans, stored):
    def cnn(conv, dense):
        layers = 1, 3, 2, 3, 1, 1, 0, activation, SEED, conv, 3, 4, 4, activation, SEED, dense
        return stored("CNN", training(), 3, *layers)

    conv = pack(2, drawn((36, 6 / conv_fans)), [0] * 3)
    dense = pack(18, drawn((72, 6 / dense_fans)), [0] * 4)
    x = normal(5, 2, 4, 4)
    assert_allclose(cnn(-1, -1).predict(x), cnn(conv, dense).predict(x), atol=1e-15)


def test_the_limit_on_drawn_weights_also_counts_the_inputs_width(stored):
    model = stored("VANILLA_RNN", 4000, SEED, -1)
    with pytest.raises(ValueError, match="at most 16777216, got 20000000"):
        model.forward(np.ones((1, 1, 1000)))
