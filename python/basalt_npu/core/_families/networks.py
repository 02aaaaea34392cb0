"""Networks of several layers. They are float64, and unrelated to ``basalt_npu.runtime``."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy.typing as npt

from basalt_sim.common import scalars

from .. import _args
from .._args import Floats
from .._decoded import DecodedModel
from .._dispatch import built_in
from .._fields import Fields
from .._kind import ModelKind
from .._numerics import refuses_overflow
from .costs import require_affordable, require_drawable
from .layers import Conv, Dense, Flatten, MaxPool
from .sequence_layers import GRU, LSTM, SelfAttention, SequenceLayer, VanillaRNN, sequences

MAX_SEQUENCE_LAYERS = 1_000
MAX_CNN_LAYERS = 100_000

# In the order of their tags in a file, which count from 1.
_SEQUENCE_LAYERS: tuple[type[SequenceLayer], ...] = (LSTM, GRU, VanillaRNN, SelfAttention)
_CNN_LAYERS: tuple[type[Conv | MaxPool | Flatten | Dense], ...] = (Conv, MaxPool, Flatten, Dense)
_LOSSES = ("categorical_cross_entropy", "binary_cross_entropy", "mean_squared_error")


class Training(NamedTuple):
    """How a network was trained. ``optimizer`` is Java's number for it, kept as stored."""

    loss: str
    optimizer: int
    learning_rate: float
    beta1: float
    beta2: float
    epsilon: float

    @classmethod
    def read(cls, fields: Fields) -> "Training":
        """Read the 40 bytes of these settings."""
        loss, optimizer = fields.option("the loss", _LOSSES), fields.get_int()
        return cls(loss, optimizer, *fields.get_doubles(4).tolist())


@built_in
class SequenceNetwork(DecodedModel):
    """Recurrent and attention ``layers``, ``pooling`` over time, then a dense ``head``.

    Attributes:
        features: The input's width; None if the first layer takes any, having no stored weights.
        pooling: ``"last"`` takes the last time step, and ``"mean"`` the mean of all.
    """

    kind = ModelKind.SEQUENCE_NETWORK

    def _read(self, fields: Fields) -> None:
        def read_layer() -> SequenceLayer:
            tag = scalars.integer("a layer's tag", fields.get_byte(), 1, len(_SEQUENCE_LAYERS))
            return _SEQUENCE_LAYERS[tag - 1].read_embedded(fields)

        count = fields.count("the layer count", 0, MAX_SEQUENCE_LAYERS, item_bytes=15)
        self.layers = tuple(read_layer() for _ in range(count))
        self.pooling = fields.option("pooling", ("last", "mean"))
        self.head = Dense(fields)
        self.training = Training.read(fields)
        self.gradient_clip = fields.get_double()
        self.features = _input_width([*self.layers, self.head])
        require_drawable(_drawn_weights([*self.layers, self.head], 1))

        if not self.gradient_clip > 0:
            raise ValueError(f"gradient_clip must be above 0, got {self.gradient_clip}")
        loss, head = self.training.loss, self.head
        if loss == "categorical_cross_entropy":
            scalars.choice(f"the head's activation for {loss}", head.activation, ("softmax",))
            scalars.integer(f"the head's units for {loss}", head.units, 2)
        elif loss == "binary_cross_entropy":
            scalars.choice(f"the head's activation for {loss}", head.activation, ("sigmoid",))

    @refuses_overflow
    def predict(self, X: npt.ArrayLike) -> Floats:
        """Map shape (batch, time, features) to the head's outputs, shape (batch, units)."""
        result = sequences(X, self.features)
        # The limit on their weights also bounds what the layers cost for each time step.
        require_drawable(_drawn_weights([*self.layers, self.head], result.shape[2]))
        _, cost = self.head.plan((self.layers[-1].units if self.layers else result.shape[2],))
        require_affordable([cost], result[0].size, len(self._payload))
        for layer in self.layers:
            result = layer.forward(result)
        return self.head.forward(result[:, -1] if self.pooling == "last" else result.mean(axis=1))


@built_in
class CNN(DecodedModel):
    """``layers`` of convolution and pooling, then one that flattens, then dense ones.

    Attributes:
        features: The input's channels; None if no convolution with stored weights comes first.
    """

    kind = ModelKind.CNN

    def _read(self, fields: Fields) -> None:
        self.training = Training.read(fields)
        count = fields.count("the layer count", 1, MAX_CNN_LAYERS, item_bytes=4)
        layers, flat = [], False
        for index in range(count):
            layer = fields.option("a layer's tag", _CNN_LAYERS, first=1)
            if (layer is Dense) != flat:
                raise ValueError(
                    "a CNN needs one Flatten, with only Conv and MaxPool before it and only Dense "
                    f"after it, got {layer.__name__} as layer {index}"
                )
            flat |= layer is Flatten
            layers.append(layer(fields))
        if not flat:
            raise ValueError("a CNN needs one Flatten, got none")
        self.layers = tuple(layers)
        self.features = _input_width([layer for layer in layers if isinstance(layer, Conv)])
        _input_width([layer for layer in layers if isinstance(layer, Dense)])
        require_drawable(
            _drawn_weights([one for one in layers if isinstance(one, Conv | Dense)], 1)
        )

    @refuses_overflow
    def predict(self, X: npt.ArrayLike) -> Floats:
        """Map shape (batch, channels, height, width) to the outputs, shape (batch, units)."""
        result = _args.finite_tensor(
            "X", X, batch=None, channels=self.features, height=None, width=None
        )
        shape, costs = result.shape[1:], []
        for layer in self.layers:
            shape, cost = layer.plan(shape)
            costs.append(cost)
        require_affordable(costs, result[0].size, len(self._payload))
        for layer in self.layers:
            result = layer.forward(result)
        return result


def _input_width(layers: Sequence[SequenceLayer | Conv | Dense]) -> int | None:
    """The width that a chain of layers takes, after checking that each fits the one before it."""
    for before, layer in itertools.pairwise(layers):
        if layer.features not in (None, before.units):
            raise ValueError(
                f"a {type(layer).__name__} needs a width of {layer.features}, "
                f"and the {type(before).__name__} before it gives {before.units}"
            )
    return layers[0].features if layers else None


def _drawn_weights(layers: Sequence[SequenceLayer | Conv | Dense], features: int) -> int:
    """The weights that a chain draws for this width. Flattening an image can only add to them."""
    widths = [features, *(layer.units for layer in layers)]
    return sum(layer.drawn_weights(width) for layer, width in zip(layers, widths, strict=False))
