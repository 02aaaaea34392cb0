"""The dense, convolution and pooling layers, which occur only within a network."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .._args import Floats
from .._fields import Fields
from .._model import Immutable
from .._numerics import chunks, sigmoid, softmax
from .costs import COPY, Cost
from .weights import draw, read_width

# Of one sample: (channels, height, width) for an image, and (values,) once it is flat.
Shape = tuple[int, ...]

# In the order of their numbers in a file.
_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "none": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
    "softmax": softmax,
    "gelu": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "silu": lambda x: x * sigmoid(x),
}


class _Weighted(Immutable):
    """A layer that computes ``activation(weights @ x + bias)``.

    Attributes:
        features: The input's width or channels; None if the layer has no stored weights.
        units: The output's width or channels.
    """

    units: int
    weights: Floats | None
    bias: Floats | None

    def _read_weights(self, fields: Fields, *window: int) -> None:
        self.activation = fields.option("the activation", tuple(_ACTIVATIONS))
        self.seed = fields.get_long()
        self.features = read_width(fields)
        if self.features is None:
            self.weights = self.bias = None
        else:
            self.weights = fields.array("weights", self.units, self.features, *window)
            self.bias = fields.array("bias", self.units)

    def _parameters(self, features: int, *window: int) -> tuple[Floats, Floats]:
        if self.weights is not None and self.bias is not None:
            return self.weights, self.bias
        fans = math.prod(window) * (features + (0 if self.activation == "relu" else self.units))
        [weights] = draw(self.seed, ((self.units, features, *window), math.sqrt(6 / fans)))
        return weights, np.zeros(self.units)


class Dense(_Weighted):
    """A fully connected layer, with ``weights`` of shape (units, features)."""

    def __init__(self, fields: Fields) -> None:
        self.units = fields.count("units")
        self._read_weights(fields)

    def drawn_weights(self, features: int) -> int:
        """How many weights a call draws for an input of this width."""
        return self.units * features if self.weights is None else 0

    def plan(self, shape: Shape) -> tuple[Shape, Cost]:
        """The output's shape for a sample of this shape, and the cost."""
        if self.features not in (None, shape[0]):
            raise ValueError(
                f"X must give a dense layer the {self.features} values that it was trained on, "
                f"got {shape[0]}: the images have another size"
            )
        return (self.units,), Cost(self.drawn_weights(shape[0]), self.units * shape[0], self.units)

    def forward(self, X: Floats) -> Floats:
        """Map shape (batch, features) to (batch, units)."""
        weights, bias = self._parameters(X.shape[1])
        return _ACTIVATIONS[self.activation](X @ weights.T + bias)


class Conv(_Weighted):
    """A 2-D cross-correlation, with ``weights`` of shape (units, features, height, width)."""

    def __init__(self, fields: Fields) -> None:
        self.units = fields.count("the filter count")
        self.window = _read_pair(fields, "window")
        self.stride = _read_pair(fields, "stride")
        self.padding = fields.option("padding", ("valid", "same"))
        self._read_weights(fields, *self.window)
        if self.activation == "softmax":
            raise ValueError("a convolution's activation must act on each element, got softmax")

    def drawn_weights(self, features: int) -> int:
        """How many weights a call draws for an input with these channels."""
        return self.units * features * math.prod(self.window) if self.weights is None else 0

    def plan(self, shape: Shape) -> tuple[Shape, Cost]:
        """The output's shape for a sample of this shape, and the cost."""
        channels, *size = shape
        padded = [n + sum(pair) for n, pair in zip(size, self._margins(size), strict=True)]
        size = _count_windows(padded, self.window, self.stride)
        copied = math.prod(size) * channels * math.prod(self.window)
        values = channels * math.prod(padded) + self.units * math.prod(size)
        cost = Cost(self.drawn_weights(channels), copied * (self.units + COPY), values)
        return (self.units, *size), cost

    def forward(self, X: Floats) -> Floats:
        """Map shape (batch, features, height, width) to (batch, units, new height, new width)."""
        weights, bias = self._parameters(X.shape[1], *self.window)
        if self.padding == "same":
            X = np.pad(X, [(0, 0), (0, 0), *self._margins(X.shape[2:])])
        windows = _windows(X, self.window, self.stride)
        batch, _, height, width = windows.shape[:4]
        result = np.empty((batch, height, width, self.units))
        # The product copies its windows, so it takes a few images, rows or columns at a time.
        for images in chunks(batch, windows[0].size):
            for rows in chunks(height, windows[0, :, 0].size):
                for columns in chunks(width, windows[0, :, 0, 0].size):
                    part = windows[images, :, rows, columns]
                    products = np.tensordot(part, weights, ((1, 4, 5), (1, 2, 3)))
                    result[images, rows, columns] = products + bias
        return _ACTIVATIONS[self.activation](result).transpose(0, 3, 1, 2)

    def _margins(self, size: Sequence[int]) -> list[tuple[int, int]]:
        if self.padding == "valid":
            return [(0, 0), (0, 0)]
        return list(map(_same_padding, size, self.window, self.stride))


class MaxPool(Immutable):
    """The maximum of each whole ``window``."""

    def __init__(self, fields: Fields) -> None:
        self.window = _read_pair(fields, "window")
        stride = _read_pair(fields, "stride", low=0)
        if any(stride) and not all(stride):
            raise ValueError(f"a pool's strides must be both positive or both 0, got {stride}")
        self.stride = stride if all(stride) else self.window

    def plan(self, shape: Shape) -> tuple[Shape, Cost]:
        """The output's shape for a sample of this shape, and the cost."""
        output = (shape[0], *_count_windows(shape[1:], self.window, self.stride))
        values = math.prod(output)
        return output, Cost(0, COPY * values * math.prod(self.window), values)

    def forward(self, X: Floats) -> Floats:
        """Map shape (batch, channels, height, width) to a smaller height and width."""
        windows = _windows(X, self.window, self.stride)
        result = windows[..., 0, 0].copy(order="K")
        for i, j in np.ndindex(*self.window):  # Much faster than reducing two short axes.
            np.maximum(result, windows[..., i, j], out=result)
        return result


class Flatten(Immutable):
    """Lays each image out as one row, channel by channel."""

    def __init__(self, fields: Fields) -> None:
        """It has no fields."""

    def plan(self, shape: Shape) -> tuple[Shape, Cost]:
        """The output's shape for a sample of this shape, and the cost."""
        return (math.prod(shape),), Cost(0, 0, math.prod(shape))

    def forward(self, X: Floats) -> Floats:
        """Map shape (batch, channels, height, width) to (batch, their product)."""
        return X.flatten().reshape(len(X), -1)


def _read_pair(fields: Fields, name: str, low: int = 1) -> tuple[int, int]:
    return fields.count(f"the {name}'s height", low), fields.count(f"the {name}'s width", low)


def _same_padding(size: int, window: int, stride: int) -> tuple[int, int]:
    """The zeros before and after an axis that give ``ceil(size / stride)`` outputs."""
    total = max(0, (size - 1) // stride * stride + window - size)
    return total // 2, total - total // 2


def _count_windows(size: Sequence[int], window: Shape, stride: Shape) -> list[int]:
    """How many whole windows fit along the height and along the width."""
    if size[0] < window[0] or size[1] < window[1]:
        raise ValueError(
            f"X must give each layer images at least as large as its window {window}, "
            f"got {tuple(size)}"
        )
    return [(n - k) // step + 1 for n, k, step in zip(size, window, stride, strict=True)]


def _windows(X: Floats, window: tuple[int, int], stride: tuple[int, int]) -> Floats:
    """A view of shape (batch, channels, new height, new width, *window)."""
    return sliding_window_view(X, (1, 1, *window))[:, :, :: stride[0], :: stride[1], 0, 0]
