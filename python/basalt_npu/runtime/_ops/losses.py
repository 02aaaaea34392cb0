"""The losses. Each is a mean, with shape (1,)."""

import torch.nn.functional as F
from torch import Tensor

from basalt_sim.common import scalars

from .indexing import read_indices


def mse(prediction: Tensor, target: Tensor) -> Tensor:
    _require_equal_shapes("MSE", prediction, target)
    return F.mse_loss(prediction, target).view(1)


def l1_loss(prediction: Tensor, target: Tensor) -> Tensor:
    _require_equal_shapes("L1Loss", prediction, target)
    return F.l1_loss(prediction, target).view(1)


def smooth_l1_loss(prediction: Tensor, target: Tensor, beta: float) -> Tensor:
    _require_equal_shapes("SmoothL1Loss", prediction, target)
    beta = scalars.float32("beta", beta)
    if beta <= scalars.FLOAT32_UNDERFLOW:
        return l1_loss(prediction, target)
    return F.smooth_l1_loss(prediction, target, beta=beta).view(1)


def bce_with_logits_loss(logits: Tensor, target: Tensor) -> Tensor:
    _require_equal_shapes("BCEWithLogitsLoss", logits, target)
    return F.binary_cross_entropy_with_logits(logits, target.detach()).view(1)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    if logits.ndim != 2 or targets.numel() != logits.shape[0]:
        raise ValueError(
            "cross_entropy expects logits [N, C] and N targets, "
            f"got shapes {tuple(logits.shape)} and {tuple(targets.shape)}"
        )
    classes = read_indices("targets", targets, 0, logits.shape[1])
    return F.cross_entropy(logits, classes.view(-1)).view(1)


def _require_equal_shapes(loss: str, prediction: Tensor, target: Tensor) -> None:
    if prediction.shape != target.shape:
        raise ValueError(
            f"{loss} expects equal shapes, got {tuple(prediction.shape)} and {tuple(target.shape)}"
        )
