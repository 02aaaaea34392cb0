"""``Tensor`` and its operators."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from numbers import Real
from time import perf_counter_ns
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F

from basalt_sim.common import scalars

from . import _checks as check
from . import _events
from ._checks import Pair, Shape
from ._metrics import report_tensor_operator
from ._ops import basic, indexing, layers, losses
from ._tensor_parts.creation import Creation
from ._tensor_parts.gradients import Gradients
from ._tensor_parts.values import Values

_NONE: Mapping[str, Tensor] = MappingProxyType({})


class Tensor(Creation, Values, Gradients):
    """A float32 tensor on the CPU, with at least one axis and no empty one.

    Operators run at once and return new tensors that share no memory with their inputs.

    Example:
        >>> from basalt_npu.runtime import Tensor
        >>> weight = Tensor.of([[1.0], [2.0]], requires_grad=True)
        >>> loss = (Tensor.of([[3.0, 4.0]]) @ weight).mse(Tensor.of([[10.0]]))
        >>> loss.backward()
        >>> loss.item(), weight.grad()
        (1.0, array([6., 8.], dtype=float32))
    """

    __slots__ = ()
    # Makes `numpy_scalar * tensor` come here, where NumPy would drop the graph.
    __array_ufunc__ = None
    # Otherwise `in` would iterate, compare rows by identity, and always say False.
    __contains__ = None

    def add(self, other: Tensor | float) -> Tensor:
        """``self + other``, with NumPy's broadcasting."""
        return _binary(basic.add, self, other)

    def sub(self, other: Tensor | float) -> Tensor:
        """``self - other``, with NumPy's broadcasting."""
        return _binary(basic.sub, self, other)

    def mul(self, other: Tensor | float) -> Tensor:
        """``self * other``, with NumPy's broadcasting."""
        return _binary(basic.mul, self, other)

    def mat_mul(self, other: Tensor) -> Tensor:
        """``self @ other``, by NumPy's rules."""
        return run(basic.mat_mul, self, {"other": other})

    def batched_mat_mul(self, other: Tensor) -> Tensor:
        """[B, M, K] times [B, K, N], with no broadcasting."""
        return run(basic.batched_mat_mul, self, {"other": other})

    def __getitem__(self, key: Any) -> Tensor:
        """A copy of the elements that NumPy would select. A single one has shape (1,)."""
        parts = key if isinstance(key, tuple) else (key,)
        return run(indexing.index, self, _NONE, tuple(map(_index_part, parts)))

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __add__(self, other: Tensor | float) -> Tensor:
        return self.add(other)

    def __radd__(self, other: float) -> Tensor:
        return self.add(other)

    def __mul__(self, other: Tensor | float) -> Tensor:
        return self.mul(other)

    def __rmul__(self, other: float) -> Tensor:
        return self.mul(other)

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.mat_mul(other)

    def __sub__(self, other: Tensor | float) -> Tensor:
        return self.sub(other)

    def __rsub__(self, other: float) -> Tensor:
        return _binary(basic.sub, self, other, reflected=True)

    def __truediv__(self, other: Tensor | float) -> Tensor:
        return _binary(basic.div, self, other)

    def __rtruediv__(self, other: float) -> Tensor:
        return _binary(basic.div, self, other, reflected=True)

    def __pow__(self, other: Tensor | float) -> Tensor:
        return _binary(basic.power, self, other)

    def __rpow__(self, other: float) -> Tensor:
        return _binary(basic.power, self, other, reflected=True)

    def __neg__(self) -> Tensor:
        return run(torch.neg, self)

    def __abs__(self) -> Tensor:
        return run(torch.abs, self)

    def sum(self, dimension: int | None = None) -> Tensor:
        """The sum along one axis, or of everything with shape (1,)."""
        return run(basic.sum, self, _NONE, dimension)

    def mean(self, dimension: int | None = None) -> Tensor:
        """The mean along one axis, or of everything with shape (1,)."""
        return run(basic.mean, self, _NONE, dimension)

    def permute(self, *permutation: Shape) -> Tensor:
        """A copy whose axis i is this tensor's axis ``permutation[i]``."""
        return run(basic.permute, self, _NONE, check.integers("permutation", permutation))

    def reshape(self, *shape: Shape) -> Tensor:
        """A copy in another shape. One size may be -1."""
        return run(basic.reshape, self, _NONE, check.integers("shape", shape))

    def relu(self) -> Tensor:
        """``max(x, 0)`` for each element."""
        return run(torch.relu, self)

    def sigmoid(self) -> Tensor:
        """``1 / (1 + exp(-x))`` for each element."""
        return run(torch.sigmoid, self)

    def tanh(self) -> Tensor:
        """The hyperbolic tangent of each element."""
        return run(torch.tanh, self)

    def gelu(self) -> Tensor:
        """GELU in its tanh approximation."""
        return run(basic.gelu, self)

    def silu(self) -> Tensor:
        """``x * sigmoid(x)`` for each element."""
        return run(F.silu, self)

    def leaky_relu(self, negative_slope: float = 0.01) -> Tensor:
        """``x`` where it is positive, and ``negative_slope * x`` elsewhere."""
        return run(basic.leaky_relu, self, _NONE, negative_slope)

    def elu(self, alpha: float = 1.0) -> Tensor:
        """``x`` where it is positive, and ``alpha * (exp(x) - 1)`` elsewhere."""
        return run(basic.elu, self, _NONE, alpha)

    def softmax(self, dimension: int = -1) -> Tensor:
        """``exp(x)``, scaled so that it sums to 1 along one axis."""
        return run(basic.softmax, self, _NONE, dimension)

    def mse(self, target: Tensor) -> Tensor:
        """The mean squared difference over all elements."""
        return run(losses.mse, self, {"target": target})

    def l1_loss(self, target: Tensor) -> Tensor:
        """The mean absolute difference over all elements."""
        return run(losses.l1_loss, self, {"target": target})

    def smooth_l1_loss(self, target: Tensor, beta: float = 1.0) -> Tensor:
        """The mean of d² / (2 beta) where |d| < beta, else |d| - beta / 2. L1 if beta <= 0."""
        return run(losses.smooth_l1_loss, self, {"target": target}, beta)

    def bce_with_logits_loss(self, target: Tensor) -> Tensor:
        """The mean binary cross-entropy of these logits. ``target`` gets no gradient."""
        return run(losses.bce_with_logits_loss, self, {"target": target})

    def cross_entropy(self, targets: Tensor) -> Tensor:
        """The mean cross-entropy of these [N, C] logits, for N class indices in any shape."""
        return run(losses.cross_entropy, self, {"targets": targets})

    def layer_norm(self, gamma: Tensor, beta: Tensor, epsilon: float = 1e-5) -> Tensor:
        """Normalise along the last axis, then scale and shift."""
        return run(layers.layer_norm, self, {"gamma": gamma, "beta": beta}, epsilon)

    def group_norm(self, gamma: Tensor, beta: Tensor, groups: int, epsilon: float = 1e-5) -> Tensor:
        """Normalise each group of channels in each sample of [N, C, ...], then scale and shift."""
        return run(layers.group_norm, self, {"gamma": gamma, "beta": beta}, groups, epsilon)

    def batch_norm2d(
        self,
        gamma: Tensor,
        beta: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        epsilon: float = 1e-5,
        momentum: float = 0.1,
        training: bool = True,
    ) -> Tensor:
        """Normalise each channel of [N, C, H, W], then scale and shift.

        Training uses the batch's mean and biased variance, and moves the running statistics in
        place, by ``momentum``, towards that mean and the unbiased variance.
        """
        operands = {
            "gamma": gamma,
            "beta": beta,
            "running_mean": running_mean,
            "running_var": running_var,
        }
        output = run(layers.batch_norm2d, self, operands, epsilon, momentum, bool(training))
        if training:
            running_mean._storage.overwritten = running_var._storage.overwritten = True
        return output

    def conv2d(
        self,
        weight: Tensor,
        *,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        groups: int = 1,
    ) -> Tensor:
        """Convolve [N, C, H, W] with a weight [O, C / groups, kh, kw], without a bias."""
        return run(
            layers.conv2d,
            self,
            {"weight": weight},
            stride=check.pair("stride", stride, 1),
            padding=check.pair("padding", padding, 0),
            dilation=check.pair("dilation", dilation, 1),
            groups=scalars.count("groups", groups),
        )

    def max_pool2d(self, kernel_size: Pair, *, stride: Pair | None = None) -> Tensor:
        """The maximum of each whole window of [N, C, H, W]. The stride defaults to the window."""
        stride = kernel_size if stride is None else stride
        return run(layers.max_pool2d, self, _NONE, kernel_size, stride)

    def dropout(self, probability: float, training: bool, seed: int) -> Tensor:
        """In training, zero elements by the seed's mask and divide the rest by 1 - probability."""
        return run(layers.dropout, self, _NONE, probability, training, seed)

    def embedding(self, weight: Tensor) -> Tensor:
        """Look up a row of ``weight`` for each of these indices. The result has one more axis."""
        return run(layers.embedding, self, {"weight": weight})


def require_tensor(name: str, value: object) -> None:
    """Refuse anything but a ``Tensor``, with advice for one of torch's."""
    if isinstance(value, torch.Tensor):
        raise TypeError(
            f"{name} must be of type Tensor, got torch.Tensor, which Tensor.from_torch wraps"
        )
    scalars.instance(name, value, Tensor)


def run(
    operator: Callable[..., torch.Tensor],
    input: Tensor,
    operands: Mapping[str, Tensor] = _NONE,
    *options: Any,
    **keywords: Any,
) -> Tensor:
    """Call a function of ``_ops`` on tensors. ``operands`` are named for the sake of errors."""
    context = input.context
    values = [input.to_torch()]
    for name, operand in operands.items():
        require_tensor(name, operand)
        values.append(operand.to_torch())
        if operand.context is not context:
            raise ValueError(
                f"{operator.__name__}: {name} must be in the context of the input, "
                "but is from another"
            )
    start = perf_counter_ns() if _events.timing else None
    value = operator(*values, *options, **keywords)
    if start is not None:
        nanos = perf_counter_ns() - start
        report_tensor_operator(operator.__name__, nanos, value.numel(), context.threads)
    return Tensor(value, context, (input, *operands.values()))


def _binary(
    operator: Callable[..., torch.Tensor],
    input: Tensor,
    other: Tensor | float,
    reflected: bool = False,
) -> Tensor:
    if isinstance(other, Tensor) or not isinstance(other, Real):
        return run(operator, input, {"other": other})  # type: ignore[dict-item]
    return run(operator, input, _NONE, float(other), reflected)


def _index_part(part: Any) -> Any:
    """One part of an index as NumPy takes it. The whole numbers of a ``Tensor`` become integers."""
    if isinstance(part, Tensor):
        limit = indexing.EXACT_INTEGERS
        part = indexing.read_indices("an index", part.to_torch(), 1 - limit, limit)
    return part.numpy(force=True) if isinstance(part, torch.Tensor) else part
