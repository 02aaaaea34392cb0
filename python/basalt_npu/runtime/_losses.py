"""The losses as objects."""

from abc import ABC, abstractmethod

from basalt_sim.common import scalars

from ._tensor import Tensor, require_tensor


class Loss(ABC):
    """From a prediction and a target to a tensor of shape (1,). Calling it calls ``loss``."""

    @abstractmethod
    def loss(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Compute the loss."""

    def __call__(self, prediction: Tensor, target: Tensor) -> Tensor:
        return self.loss(prediction, target)


class MSELoss(Loss):
    """The mean squared difference between two tensors of one shape."""

    def loss(self, prediction: Tensor, target: Tensor) -> Tensor:
        return _checked(prediction).mse(target)


class L1Loss(Loss):
    """The mean absolute difference between two tensors of one shape."""

    def loss(self, prediction: Tensor, target: Tensor) -> Tensor:
        return _checked(prediction).l1_loss(target)


class SmoothL1Loss(Loss):
    """Quadratic for differences below ``beta`` and linear above it. At 0 it is ``L1Loss``."""

    def __init__(self, beta: float = 1.0) -> None:
        self._beta = scalars.non_negative("beta", beta)

    @property
    def beta(self) -> float:
        return self._beta

    def loss(self, prediction: Tensor, target: Tensor) -> Tensor:
        return _checked(prediction).smooth_l1_loss(target, self._beta)


class BCEWithLogitsLoss(Loss):
    """The mean binary cross-entropy between logits and targets of the same shape."""

    def loss(self, prediction: Tensor, target: Tensor) -> Tensor:
        return _checked(prediction).bce_with_logits_loss(target)


class CrossEntropyLoss(Loss):
    """The mean cross-entropy between [N, C] logits and N class indices."""

    def loss(self, prediction: Tensor, target: Tensor) -> Tensor:
        return _checked(prediction).cross_entropy(target)


def _checked(prediction: Tensor) -> Tensor:
    require_tensor("prediction", prediction)
    return prediction
