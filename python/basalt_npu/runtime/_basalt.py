"""``Basalt``: a context with a factory for most things in the runtime."""

import itertools
from collections.abc import Iterable
from typing import Literal

import numpy as np
from typing_extensions import Self

from basalt_sim.common import scalars

from . import _checks as check
from ._came import CAME
from ._checks import Data, Pair, Shape
from ._context import NativeContext
from ._graph import Graph
from ._losses import BCEWithLogitsLoss, CrossEntropyLoss, L1Loss, MSELoss, SmoothL1Loss
from ._metrics import BasaltMetrics, MetricsSnapshot
from ._modules.base import Same
from ._modules.dag import ComputationGraph
from ._modules.dense import Linear
from ._modules.elementwise import Activation
from ._modules.images import Conv2d, DepthwiseSeparableConv2d
from ._modules.norms import GroupNorm
from ._modules.sequential import Sequential
from ._optimizer_base import Optimizer
from ._optimizers import SGD, AdamW
from ._random import GOLDEN_SEED
from ._schedulers import CosineAnnealingLR, StepLR
from ._tensor import Tensor


class Basalt(NativeContext):
    """A context: it owns tensors and their graph, and sets torch's thread count while it is open.

    Inside ``with``, new tensors belong to it; the end of the block closes it and its tensors.
    ``randn``, ``linear`` and the two convolutions take their seeds from one counter, so a program
    gets different values from each call and the same ones in each run.

    Args:
        threads: Up to 256. 0 leaves torch's thread count alone.

    Example:
        >>> from basalt_npu.runtime import Basalt
        >>> with Basalt(threads=2) as basalt:
        ...     layer = basalt.linear(3, 2)
        ...     basalt.stats()
        Stats(live_tensors=2, live_bytes=32, graph_nodes=0)
    """

    def __init__(self, threads: int = 0) -> None:
        super().__init__(threads)
        self._seeds = itertools.count(GOLDEN_SEED, GOLDEN_SEED)

    @classmethod
    def create(cls, threads: int = 0) -> Self:
        """The same as ``Basalt(threads)``."""
        return cls(threads)

    @property
    def context(self) -> Self:
        """This object, which can be passed wherever a context is taken."""
        return self

    def graph(self) -> Graph:
        """A view of this context's graph."""
        return Graph(self)

    def metrics(self) -> MetricsSnapshot:
        """The operator statistics, with this context's memory."""
        return BasaltMetrics.snapshot(self)

    def tensor(self, data: Data, *shape: Shape) -> Tensor:
        """``Tensor.of`` in this context."""
        return Tensor.of(data, check.shape(shape) if shape else None, context=self)

    def zeros(self, *shape: Shape) -> Tensor:
        """``Tensor.zeros`` in this context."""
        return Tensor.zeros(*shape, context=self)

    def randn(self, *shape: Shape) -> Tensor:
        """Standard normal values. The Java runtime's are uniform, as ``Tensor.random`` gives."""
        sizes = check.shape(shape)
        generator = np.random.default_rng(scalars.seed(next(self._seeds)))
        return Tensor.of(generator.standard_normal(sizes, np.float32), context=self)

    def parameter(self, *shape: Shape, data: Data | None = None) -> Tensor:
        """A trainable tensor: zeros, or a copy of ``data``."""
        if data is None:
            return Tensor.parameter(*shape, context=self)
        sizes = check.shape(shape) if shape else None
        return Tensor.of(data, sizes, requires_grad=True, context=self)

    def linear(self, input_size: int, output_size: int) -> Linear:
        """A ``Linear`` with the next seed."""
        return Linear(input_size, output_size, seed=next(self._seeds), context=self)

    def conv2d(
        self,
        input_channels: int,
        output_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
        *,
        java_layout: bool = False,
    ) -> Conv2d:
        """A ``Conv2d`` with the next seed."""
        return Conv2d(
            input_channels,
            output_channels,
            kernel_size,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            java_layout=java_layout,
            seed=next(self._seeds),
            context=self,
        )

    def depthwise_separable_conv2d(
        self,
        input_channels: int,
        output_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        *,
        java_layout: bool = False,
    ) -> DepthwiseSeparableConv2d:
        """A ``DepthwiseSeparableConv2d`` with the next seed."""
        return DepthwiseSeparableConv2d(
            input_channels,
            output_channels,
            kernel_size,
            stride=stride,
            padding=padding,
            java_layout=java_layout,
            seed=next(self._seeds),
            context=self,
        )

    def group_norm(self, num_groups: int, num_channels: int) -> GroupNorm[Same]:
        """A ``GroupNorm`` in this context."""
        return GroupNorm(num_groups, num_channels, context=self)

    def activation(self, kind: Activation.Kind | str) -> Activation[Same]:
        """``Activation(kind)``."""
        return Activation(kind)

    sequential = staticmethod(Sequential.start)

    def computation_graph(self) -> ComputationGraph.Builder:
        """``ComputationGraph.builder()``."""
        return ComputationGraph.builder()

    def sgd(self, parameters: Iterable[Tensor], learning_rate: float) -> SGD:
        """``SGD`` without weight decay."""
        return SGD(parameters, learning_rate)

    def adamw(self, parameters: Iterable[Tensor], learning_rate: float) -> AdamW:
        """``AdamW`` with its defaults."""
        return AdamW(parameters, learning_rate)

    def optimizer(
        self,
        kind: Literal["sgd", "adam", "adamw", "came"],
        parameters: Iterable[Tensor],
        learning_rate: float,
    ) -> Optimizer:
        """An optimizer with its defaults. ``"adam"`` is AdamW without weight decay."""
        if kind == "adam":
            return AdamW(parameters, learning_rate, weight_decay=0.0)
        kinds: dict[str, type[Optimizer]] = {"sgd": SGD, "adamw": AdamW, "came": CAME}
        if kind not in kinds:
            raise ValueError(f"kind must be 'sgd', 'adam', 'adamw' or 'came', got {kind!r}")
        return kinds[kind](parameters, learning_rate)

    def step_lr(self, optimizer: Optimizer, step_size: int, gamma: float) -> StepLR:
        """A ``StepLR`` schedule."""
        return StepLR(optimizer, step_size, gamma)

    def cosine_annealing_lr(
        self, optimizer: Optimizer, t_max: int, eta_min: float = 0.0
    ) -> CosineAnnealingLR:
        """A ``CosineAnnealingLR`` schedule."""
        return CosineAnnealingLR(optimizer, t_max, eta_min)

    def mse(self) -> MSELoss:
        """An ``MSELoss``."""
        return MSELoss()

    def cross_entropy(self) -> CrossEntropyLoss:
        """A ``CrossEntropyLoss``."""
        return CrossEntropyLoss()

    def l1_loss(self) -> L1Loss:
        """An ``L1Loss``."""
        return L1Loss()

    def smooth_l1_loss(self, beta: float = 1.0) -> SmoothL1Loss:
        """A ``SmoothL1Loss``."""
        return SmoothL1Loss(beta)

    def bce_with_logits_loss(self) -> BCEWithLogitsLoss:
        """A ``BCEWithLogitsLoss``."""
        return BCEWithLogitsLoss()
