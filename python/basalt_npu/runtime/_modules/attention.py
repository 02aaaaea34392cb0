"""Self-attention and the transformer block, on [batch, time, channels]."""

from collections.abc import Callable
from functools import partial

import torch

from basalt_sim.common import scalars

from ...core import BSF
from .._context import NativeContext
from .._ops import layers
from .._random import part_seed
from .._tensor import Tensor, run
from .base import Module
from .dense import Linear
from .elementwise import Dropout
from .layer import Layer, call_text
from .norms import LayerNorm


class _Attention(Layer[BSF, BSF]):
    def __init__(
        self,
        dimension: int,
        heads: int,
        causal: bool,
        seed: int | None,
        context: NativeContext | None,
    ) -> None:
        self._dimension = scalars.count("dimension", dimension)
        self._heads = scalars.count("heads", heads)
        if self._dimension % self._heads:
            raise ValueError(f"heads must divide dimension ({dimension}), got {heads}")
        self._causal = bool(causal)
        self.query, self.key, self.value, self.output = (
            Linear(dimension, dimension, seed=part_seed(seed, offset), context=context)
            for offset in (101, 211, 307, 401)
        )

    def _attend(self, input: Tensor, drop: Callable[[torch.Tensor], torch.Tensor] | None) -> Tensor:
        _require_sequences(self, input, self._dimension)
        query = self.query.forward(input)
        others = {"key": self.key.forward(input), "value": self.value.forward(input)}
        attended = run(layers.attention, query, others, self._heads, self._causal, drop)
        return self.output.forward(attended)


class SelfAttention(_Attention):
    """Attention with one head. With ``causal``, a position sees none after it."""

    def __init__(
        self,
        dimension: int,
        *,
        causal: bool = False,
        seed: int | None = None,
        context: NativeContext | None = None,
    ) -> None:
        super().__init__(dimension, 1, causal, seed, context)

    def forward(self, input: Tensor) -> Tensor:
        return self._attend(input, None)

    def _arguments(self) -> str:
        return call_text(self._dimension, causal=(self._causal, False))


class MultiheadAttention(_Attention):
    """Self-attention with several heads, and dropout on the attention weights.

    ``seed_step`` is that of ``Dropout``: 1 gives the masks of the Java runtime.
    """

    def __init__(
        self,
        dimension: int,
        heads: int,
        *,
        causal: bool = False,
        dropout_probability: float = 0.0,
        seed: int | None = None,
        seed_step: int | None = None,
        context: NativeContext | None = None,
    ) -> None:
        seed = _seed_or_javas(seed, seed_step)
        super().__init__(dimension, heads, causal, seed, context)
        probability = scalars.fraction("dropout_probability", dropout_probability)
        self.dropout: Dropout = Dropout(probability, seed=part_seed(seed, 503), seed_step=seed_step)

    def forward(self, input: Tensor) -> Tensor:
        if type(self.dropout) is not Dropout:  # A user's own, whose forward must run.
            return self._attend(input, partial(_call_on_torch, self.dropout, input.context))
        probability, seed = self.dropout._next_mask()
        drop = partial(layers.dropout, probability=probability, training=True, seed=seed)
        return self._attend(input, drop if probability else None)

    def _arguments(self) -> str:
        return call_text(self._dimension, self._heads, causal=(self._causal, False))


class TransformerBlock(Layer[BSF, BSF]):
    """Pre-norm: ``x + attention(norm1(x))``, then ``x + ffn2(gelu(ffn1(norm2(x))))``.

    Dropout acts on the attention weights, and on each branch before it is added. ``seed_step``
    is that of ``Dropout``: 1 gives the masks of the Java runtime.
    """

    def __init__(
        self,
        dimension: int,
        hidden_size: int,
        *,
        heads: int = 1,
        causal: bool = False,
        dropout_probability: float = 0.0,
        seed: int | None = None,
        seed_step: int | None = None,
        context: NativeContext | None = None,
    ) -> None:
        self._dimension = scalars.count("dimension", dimension)
        hidden_size, seed = (
            scalars.count("hidden_size", hidden_size),
            _seed_or_javas(seed, seed_step),
        )
        self.norm1 = LayerNorm[BSF](dimension, context=context)
        self.attention = MultiheadAttention(
            dimension,
            heads,
            causal=causal,
            dropout_probability=dropout_probability,
            seed=part_seed(seed, 11),
            seed_step=seed_step,
            context=context,
        )
        self.norm2 = LayerNorm[BSF](dimension, context=context)
        self.ffn1 = Linear(dimension, hidden_size, seed=part_seed(seed, 23), context=context)
        self.ffn2 = Linear(hidden_size, dimension, seed=part_seed(seed, 37), context=context)
        self.dropout = Dropout[BSF](
            dropout_probability, seed=part_seed(seed, 41), seed_step=seed_step
        )

    def forward(self, input: Tensor) -> Tensor:
        _require_sequences(self, input, self._dimension)
        attended = self.attention.forward(self.norm1.forward(input))
        residual = input + self._drop(attended)
        hidden = self.ffn1.forward(self.norm2.forward(residual)).gelu()
        return residual + self._drop(self.ffn2.forward(hidden))

    def _drop(self, branch: Tensor) -> Tensor:
        """Dropout, without the copy that it makes when it drops nothing."""
        if type(self.dropout) is not Dropout:  # A user's own, whose forward must run.
            return self.dropout.forward(branch)
        probability, seed = self.dropout._next_mask()
        return branch.dropout(probability, True, seed) if probability else branch

    def _arguments(self) -> str:
        return call_text(self._dimension, self.ffn1.weight.shape[1])


def _seed_or_javas(seed: int | None, seed_step: int | None) -> int | None:
    """``seed_step`` asks for Java's masks, and those follow from Java's default seed."""
    return 0 if seed is None and seed_step is not None else seed


def _call_on_torch(module: Module, context: NativeContext, value: torch.Tensor) -> torch.Tensor:
    return module.forward(Tensor.from_torch(value, context=context)).to_torch()


def _require_sequences(module: Module, input: Tensor, dimension: int) -> None:
    if input.shape[2:] != (dimension,):
        raise ValueError(
            f"{type(module).__name__} expects input [batch, time, {dimension}], "
            f"got shape {input.shape}"
        )
