"""Normalisation layers. ``gamma`` starts at 1 and scales; ``beta`` starts at 0 and shifts."""

from basalt_sim.common import scalars

from ...core import BCHW
from .. import _checks as check
from .._checks import Shape
from .._context import NativeContext
from .._tensor import Tensor
from .base import Same
from .layer import Layer, call_text


class _Norm(Layer[Same, Same]):
    def __init__(self, shape: Shape, epsilon: float, context: NativeContext | None) -> None:
        self._epsilon = scalars.zero_or_positive("epsilon", epsilon)
        self.gamma = Tensor.parameter(shape, context=context)
        self.gamma.fill(1.0)
        self.beta = Tensor.parameter(shape, context=context)

    @property
    def epsilon(self) -> float:
        return self._epsilon


class LayerNorm(_Norm[Same]):
    """Normalises along the last axis alone, whose length is the product of ``normalized_shape``."""

    def __init__(
        self,
        *normalized_shape: Shape,
        epsilon: float = 1e-5,
        context: NativeContext | None = None,
    ) -> None:
        super().__init__(check.shape(normalized_shape, "normalized_shape"), epsilon, context)

    def forward(self, input: Tensor) -> Tensor:
        return input.layer_norm(self.gamma, self.beta, self._epsilon)

    def _arguments(self) -> str:
        return call_text(*self.gamma.shape, epsilon=(self._epsilon, 1e-5))


class GroupNorm(_Norm[Same]):
    """Normalises each group of channels in each sample of [N, C, ...]."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        *,
        epsilon: float = 1e-5,
        context: NativeContext | None = None,
    ) -> None:
        self._groups = scalars.count("num_groups", num_groups)
        self._channels = scalars.count("num_channels", num_channels)
        if self._channels % self._groups:
            raise ValueError(
                f"num_groups must divide num_channels ({num_channels}), got {num_groups}"
            )
        super().__init__(self._channels, epsilon, context)

    def forward(self, input: Tensor) -> Tensor:
        return input.group_norm(self.gamma, self.beta, self._groups, self._epsilon)

    def _arguments(self) -> str:
        return call_text(self._groups, self._channels, epsilon=(self._epsilon, 1e-5))

    @property
    def num_groups(self) -> int:
        return self._groups

    @property
    def num_channels(self) -> int:
        return self._channels


class BatchNorm2d(_Norm[BCHW]):
    """Normalises each channel over the batch in training, and by running statistics otherwise.

    ``momentum`` is the weight of the new batch in ``running_mean`` and ``running_var``. Those two
    are in ``named_parameters``, but not in ``parameters``.
    """

    def __init__(
        self,
        channels: int,
        *,
        epsilon: float = 1e-5,
        momentum: float = 0.1,
        context: NativeContext | None = None,
    ) -> None:
        self._momentum = scalars.fraction("momentum", momentum, allow_one=True)
        super().__init__(
            scalars.count("channels", channels), scalars.positive("epsilon", epsilon), context
        )
        self.running_mean = Tensor.zeros(channels, context=context)
        self.running_var = Tensor.zeros(channels, context=context)
        self.running_var.fill(1.0)

    def forward(self, input: Tensor) -> Tensor:
        return input.batch_norm2d(
            self.gamma,
            self.beta,
            self.running_mean,
            self.running_var,
            self._epsilon,
            self._momentum,
            self._training,
        )

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        running = [("running_mean", self.running_mean), ("running_var", self.running_var)]
        return super().named_parameters() + running

    def _arguments(self) -> str:
        return call_text(
            self.gamma.size, epsilon=(self._epsilon, 1e-5), momentum=(self._momentum, 0.1)
        )
