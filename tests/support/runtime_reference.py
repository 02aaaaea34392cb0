"""The runtime's formulas in float64 NumPy and plain Python, with no torch in them."""

import struct
import zlib

import numpy as np

GOLDEN = 0x9E3779B97F4A7C15
MASK = 2**64 - 1


def draws(seed, count):
    """The generator's first ``count`` values in [0, 1)."""
    x, units = (seed & MASK) | 1, []
    for _ in range(count):
        x ^= (x << 13) & MASK
        x ^= x >> 7
        x ^= (x << 17) & MASK
        units.append((x >> 40) / 2**24)
    return np.array(units, np.float32)


def uniform(shape, seed, scale):
    return ((2 * draws(seed, np.prod(shape)) - 1) * np.float32(scale)).reshape(shape)


def dropout(x, probability, seed):
    kept = draws(seed, x.size).reshape(x.shape) >= np.float32(probability)
    return x * kept / (1 - probability)


def sample(*shape, seed=0):
    """float32 values, in float64: distinct, and away from the kinks at 0."""
    size = int(np.prod(shape))
    generator = np.random.default_rng([seed, *shape])
    magnitudes = generator.permutation(np.linspace(0.1, 1.5, size)) + generator.uniform(0, 0.05)
    values = magnitudes * generator.choice([-1, 1], size)
    return values.reshape(shape).astype(np.float32).astype(np.float64)


def finite_differences(function, array, step=1e-6):
    """The gradient of ``function()`` with respect to ``array``, which it reads."""
    gradient = np.empty(array.size)
    for index in range(array.size):
        centre = array.flat[index]
        array.flat[index] = centre + step
        above = function()
        array.flat[index] = centre - step
        gradient[index] = (above - function()) / (2 * step)
        array.flat[index] = centre
    return gradient


def assert_close(got, want):
    """Equal shapes, and values within a few float32 roundings of the largest one."""
    assert got.shape == want.shape
    np.testing.assert_allclose(got, want, rtol=0, atol=5e-6 * max(1, np.abs(want).max()))


def assert_function(output, tensors, reference, arrays):
    """``output`` is ``reference()``, and its gradients in ``tensors`` are those in ``arrays``."""
    want = reference()
    assert_close(output.numpy(), want)
    # Unequal weights: under a plain sum, a softmax or a norm has no gradient to get wrong.
    weights = sample(*want.shape, seed=99)
    (output * type(output).of(weights)).backward()
    for tensor, array in zip(tensors, arrays, strict=True):
        assert_close(
            tensor.grad(), finite_differences(lambda: (reference() * weights).sum(), array)
        )


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def standardise(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def per_channel(x, gamma, beta):
    shape = (-1,) + (1,) * (x.ndim - 2)
    return x * gamma.reshape(shape) + beta.reshape(shape)


def group_norm(x, gamma, beta, groups, epsilon=1e-5):
    normed = standardise(x.reshape(len(x), groups, -1), 2, epsilon).reshape(x.shape)
    return per_channel(normed, gamma, beta)


def windows(x, kernel, stride, dilation=(1, 1)):
    """[N, C, H_out, W_out, kh, kw]"""
    span = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    every = np.lib.stride_tricks.sliding_window_view(x, span, axis=(2, 3))
    return every[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def conv2d(x, weight, stride=(1, 1), padding=(0, 0), dilation=(1, 1), groups=1):
    padded = np.pad(x, [(0, 0), (0, 0), (padding[0],) * 2, (padding[1],) * 2])
    patches = windows(padded, weight.shape[2:], stride, dilation)
    parts = zip(np.split(patches, groups, 1), np.split(weight, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", *part) for part in parts], 1)


def linear(x, state, name):
    return x @ state[f"{name}.weight"] + state[f"{name}.bias"][0]


def attention(x, state, heads, causal, probability=0.0, seed=0, prefix=""):
    batch, time, channels = x.shape
    query, key, value = (
        linear(x, state, prefix + name).reshape(batch, time, heads, -1)
        for name in ("query", "key", "value")
    )
    scores = np.einsum("bthd,bshd->bhts", query, key) / np.sqrt(channels / heads)
    if causal:
        scores = scores + np.triu(np.full((time, time), -1e9), 1)
    weights = dropout(softmax(scores), probability, seed)
    mixed = np.einsum("bhts,bshd->bthd", weights, value).reshape(x.shape)
    return linear(mixed, state, prefix + "output")


def transformer_block(x, state, heads, causal, probability, seed, seed_step=2, call=0):
    """``call`` counts the earlier calls, each of which has moved the dropouts' seeds."""

    def norm(x, name):
        return standardise(x, -1) * state[f"{name}.gamma"] + state[f"{name}.beta"]

    inner_seed, seed = seed + 11 + 503 + call * seed_step, seed + 41 + 2 * call * seed_step
    attended = attention(
        norm(x, "norm1"), state, heads, causal, probability, inner_seed, "attention."
    )
    x = x + dropout(attended, probability, seed)
    hidden = gelu(linear(norm(x, "norm2"), state, "ffn1"))
    return x + dropout(linear(hidden, state, "ffn2"), probability, seed + seed_step)


def parse_checkpoint(data):
    """What another reader sees: (epoch, loss, learning rate, step), and the entries."""
    magic, version, *header, count = struct.unpack_from(">iiiddqi", data)
    assert (magic, version) == (0x42534C4B, 1)
    position, entries = 40, {}
    for _ in range(count):
        (length,) = struct.unpack_from(">i", data, position)
        name, size = struct.unpack_from(f">{length}si", data, position + 4)
        entries[name.decode()] = struct.unpack_from(f">{size}d", data, position + 8 + length)
        position += 8 + length + 8 * size
    assert position == len(data)
    return tuple(header), entries


def pack_checkpoint(header, entries):
    """The bytes for a header and a list of (name, values)."""
    data = struct.pack(">iiiddqi", 0x42534C4B, 1, *header, len(entries))
    for name, values in entries:
        text = name.encode()
        data += struct.pack(f">i{len(text)}si{len(values)}d", len(text), text, len(values), *values)
    return data


def replace_entry(data, name, values):
    """A checkpoint with one entry replaced, or removed, under a checksum that fits."""
    header, entries = parse_checkpoint(data)
    assert name in entries
    entries[name] = values
    kept = [(name, values) for name, values in entries.items() if values is not None]
    crc = zlib.crc32(pack_checkpoint(header, kept)[: -(8 + len("__basalt__/crc32") + 32)])
    kept[-1] = ("__basalt__/crc32", [0, 0, crc >> 16, crc & 0xFFFF])
    return pack_checkpoint(header, kept)


def assert_holds_all_of(data, older):
    """A checkpoint has the header and every entry of an older one."""
    (header, entries), (old_header, old) = parse_checkpoint(data), parse_checkpoint(older)
    assert header == old_header
    for name in old.keys() - {"__basalt__/crc32"}:
        assert entries[name] == old[name], name
