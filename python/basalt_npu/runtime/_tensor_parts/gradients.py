"""A tensor's gradient, and the updates that use it."""

from basalt_sim.common import scalars

from .. import _autograd, _updates
from .._checks import Floats
from .base import TensorBase


class Gradients(TensorBase):
    __slots__ = ()

    def backward(self) -> None:
        """Add the gradient of this tensor's sum to every parameter behind it. The graph stays.

        Raises:
            RuntimeError: This tensor is not an operator's result, the operator was not recorded,
                its graph was cleared, or a weight has changed since the forward pass.
        """
        _autograd.backward(self.handle, self._origin())

    def grad(self) -> Floats:
        """A flat copy of the accumulated gradient: zeros if there is none."""
        return _updates.gradient(self.handle).numpy(force=True).flatten()

    def grad_norm(self) -> float:
        """The L2 norm of the gradient."""
        return _updates.norm([_updates.gradient(self.handle)])

    def zero_grad(self) -> None:
        """Discard the accumulated gradient."""
        self.handle.grad = None

    def sgd(self, learning_rate: float, weight_decay: float = 0.0) -> None:
        """In place, ``p -= learning_rate * (gradient + weight_decay * p)``."""
        _updates.require_updatable("the tensor", self.handle)
        _updates.sgd(
            [self.handle],
            scalars.non_negative("learning_rate", learning_rate),
            scalars.non_negative("weight_decay", weight_decay),
        )

    def adam(
        self,
        learning_rate: float,
        beta1: float,
        beta2: float,
        epsilon: float,
        weight_decay: float,
        step: int,
    ) -> None:
        """One AdamW update, with moments that this tensor keeps. ``step`` counts from 1."""
        _updates.require_updatable("the tensor", self.handle)
        learning_rate = scalars.non_negative("learning_rate", learning_rate)
        options = _updates.AdamOptions(beta1, beta2, epsilon, weight_decay).checked()
        if scalars.integer("step", step, 0) == 0:
            return
        if self._storage.moments is None:
            self._storage.moments = _updates.Moments.zeros_like(self.handle)
        _updates.adamw([self.handle], [self._storage.moments], learning_rate, options, step)
