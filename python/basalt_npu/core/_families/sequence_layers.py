"""Recurrent and attention layers, which map (batch, time, features) to (batch, time, units)."""

import abc
import math
from typing import ClassVar

import numpy as np
import numpy.typing as npt

from .. import _args
from .._args import Floats
from .._decoded import DecodedModel
from .._dispatch import built_in
from .._fields import Fields
from .._kind import ModelKind
from .._numerics import chunks, refuses_overflow, sigmoid, softmax
from .costs import require_drawable
from .weights import draw, read_width


class SequenceLayer(DecodedModel):
    """A layer that stands alone in a file, or within a ``SequenceNetwork``.

    Attributes:
        features: The input's width; None if the layer takes any, having no stored weights.
        units: The output's width.
    """

    units: int

    @refuses_overflow
    def forward(self, X: npt.ArrayLike) -> Floats:
        """Map shape (batch, time, features) to (batch, time, units)."""
        return self._forward(sequences(X, self.features))

    @abc.abstractmethod
    def drawn_weights(self, features: int) -> int:
        """How many weights a call draws for an input of this width: 0 if the file holds them."""

    @abc.abstractmethod
    def _forward(self, X: Floats) -> Floats: ...


def sequences(X: npt.ArrayLike, features: int | None) -> Floats:
    """A checked input of shape (batch, time, features)."""
    return _args.finite_tensor("X", X, batch=None, time=None, features=features)


class _Recurrent(SequenceLayer):
    """A layer whose gates are stacked in blocks of ``units`` rows, and whose state starts at 0."""

    _GATES: ClassVar[int]
    input_weights: Floats | None
    recurrent_weights: Floats | None
    bias: Floats | None

    def _read(self, fields: Fields) -> None:
        self.units = fields.count("units")
        self.seed = fields.get_long()
        self.features = read_width(fields)
        rows = self._GATES * self.units
        if self.features is None:
            require_drawable(self.drawn_weights(1))
            self.input_weights = self.recurrent_weights = self.bias = None
        else:
            self.input_weights = fields.array("input_weights", rows, self.features)
            self.recurrent_weights = fields.array("recurrent_weights", rows, self.units)
            self.bias = fields.array("bias", rows)

    def drawn_weights(self, features: int) -> int:
        return self._GATES * self.units * (features + self.units) if self.features is None else 0

    def _forward(self, X: Floats) -> Floats:
        batch, time, features = X.shape
        rows = self._GATES * self.units
        W, U = self.input_weights, self.recurrent_weights
        if W is None or U is None:
            W, U = draw(
                self.seed,
                ((rows, features), math.sqrt(6 / (features + self.units))),
                ((rows, self.units), math.sqrt(3 / self.units)),
            )
        bias = 0.0 if self.bias is None else self.bias
        result = np.empty((batch, time, self.units))
        hidden, cell = np.zeros((2, batch, self.units))
        for t in range(time):
            hidden = result[:, t] = self._step(X[:, t] @ W.T + bias, U, hidden, cell)
        return result

    @abc.abstractmethod
    def _step(self, inputs: Floats, U: Floats, hidden: Floats, cell: Floats) -> Floats:
        """The next hidden state, given ``inputs = W x + bias``. An LSTM also updates ``cell``."""


@built_in
class VanillaRNN(_Recurrent):
    """``h = tanh(input_weights @ x + recurrent_weights @ h + bias)``."""

    kind = ModelKind.VANILLA_RNN
    _GATES = 1

    def _step(self, inputs: Floats, U: Floats, hidden: Floats, cell: Floats) -> Floats:
        return np.tanh(inputs + hidden @ U.T)


@built_in
class LSTM(_Recurrent):
    """Long short-term memory as in ``torch.nn.LSTM``, with one bias for both products."""

    kind = ModelKind.LSTM
    _GATES = 4

    def _step(self, inputs: Floats, U: Floats, hidden: Floats, cell: Floats) -> Floats:
        input_gate, forget_gate, candidate, output_gate = np.hsplit(inputs + hidden @ U.T, 4)
        cell *= sigmoid(forget_gate)
        cell += sigmoid(input_gate) * np.tanh(candidate)
        return sigmoid(output_gate) * np.tanh(cell)


@built_in
class GRU(_Recurrent):
    """A gated recurrent unit, with blocks for the update gate, the reset gate and the candidate.

    The reset gate acts before the recurrent weights. In ``torch.nn.GRU`` it acts after them.
    """

    kind = ModelKind.GRU
    _GATES = 3

    def _step(self, inputs: Floats, U: Floats, hidden: Floats, cell: Floats) -> Floats:
        gates = 2 * self.units
        update, reset = np.hsplit(sigmoid(inputs[:, :gates] + hidden @ U[:gates].T), 2)
        candidate: Floats = np.tanh(inputs[:, gates:] + (reset * hidden) @ U[gates:].T)
        return (1 - update) * candidate + update * hidden


@built_in
class SelfAttention(SequenceLayer):
    """One head of scaled dot-product attention, with no bias, output projection or residual.

    Attributes:
        causal: Whether a position attends only to itself and those before it.
        weights: For queries, keys and values, shape (3, units, units); None if not stored.
    """

    kind = ModelKind.SELF_ATTENTION

    def _read(self, fields: Fields) -> None:
        self.features = self.units = fields.count("units")
        self.seed = fields.get_long()
        self.causal = fields.strict_flag("causal")
        stored = fields.strict_flag("the flag for stored weights")
        self.weights = fields.array("weights", 3, self.units, self.units) if stored else None
        require_drawable(self.drawn_weights(self.units))

    def drawn_weights(self, features: int) -> int:
        return 3 * self.units**2 if self.weights is None else 0

    def _forward(self, X: Floats) -> Floats:
        weights = self.weights
        if weights is None:
            [weights] = draw(self.seed, ((3, self.units, self.units), math.sqrt(3 / self.units)))
        batch, time, _ = X.shape
        positions = np.arange(time)
        result = np.empty(X.shape)
        for part in chunks(batch, time * time):
            queries, keys, values = (X[part] @ matrix.T for matrix in weights)
            # The scores of even one long sequence would not fit, so its queries are split too.
            for span in chunks(time, time):
                scores = queries[:, span] @ keys.swapaxes(1, 2) / math.sqrt(self.units)
                if self.causal:
                    scores[:, positions[span, None] < positions] = -np.inf
                result[part, span] = softmax(scores) @ values
        return result
