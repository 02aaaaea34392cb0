"""The operators behind the modules."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from basalt_sim.common import scalars

from .. import _checks as check
from .. import _random
from .._checks import Pair
from .basic import copy
from .indexing import read_indices


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    inputs, outputs = weight.shape
    if x.shape[-1] != inputs:
        raise ValueError(
            f"Linear expects input whose last dimension is {inputs}, got shape {tuple(x.shape)}"
        )
    if bias is None:
        return x @ weight
    if x.ndim == 2:
        return torch.addmm(bias, x, weight)
    return torch.addmm(bias, x.reshape(-1, inputs), weight).view(*x.shape[:-1], outputs)


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int],
    groups: int,
    java_layout: bool = False,
) -> Tensor:
    require_images("conv2d", x)
    if weight.ndim != 4 or weight.shape[0] % groups:
        raise ValueError(
            f"conv2d: weight must be [O, I / groups, kh, kw] with O a multiple of groups "
            f"({groups}), got shape {tuple(weight.shape)}"
        )
    _, channels, height, width = x.shape
    outputs, per_group, kernel_height, kernel_width = weight.shape
    if channels != per_group * groups:
        raise ValueError(
            f"conv2d expects input with {per_group * groups} channels, got shape {tuple(x.shape)}"
        )
    window = (dilation[0] * (kernel_height - 1) + 1, dilation[1] * (kernel_width - 1) + 1)
    _require_fit("conv2d", window, (height + 2 * padding[0], width + 2 * padding[1]))
    if bias is not None:
        bias = _vector("bias", bias, outputs, "output channel")
    if not (java_layout and groups == 1 and dilation == (1, 1)):
        return torch.conv2d(x, weight, bias, stride, padding, dilation, groups)
    # The Java kernel for this case stores NHWC order under the NCHW shape, and the bias is added
    # afterwards.
    output = torch.conv2d(x, weight, None, stride, padding)
    output = output.permute(0, 2, 3, 1).contiguous().view(output.shape)
    return output if bias is None else output + bias.view(outputs, 1, 1)


def max_pool2d(x: Tensor, kernel_size: Pair, stride: Pair) -> Tensor:
    window, stride = check.pair("kernel_size", kernel_size, 1), check.pair("stride", stride, 1)
    require_images("max_pool2d", x)
    _require_fit("max_pool2d", window, (x.shape[2], x.shape[3]))
    return torch.max_pool2d(x, window, stride)


def flatten(x: Tensor) -> Tensor:
    require_images("Flatten", x)
    return copy(x).flatten(1)


def layer_norm(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Tensor:
    width = x.shape[-1]
    gamma = _vector("gamma", gamma, width, "element of the input's last dimension")
    beta = _vector("beta", beta, width, "element of the input's last dimension")
    return torch.layer_norm(x, (width,), gamma, beta, scalars.zero_or_positive("epsilon", epsilon))


def group_norm(x: Tensor, gamma: Tensor, beta: Tensor, groups: int, epsilon: float) -> Tensor:
    groups = scalars.count("groups", groups)
    if x.ndim < 2 or x.shape[1] % groups:
        raise ValueError(
            f"group_norm expects input [N, C, ...] with C a multiple of groups ({groups}), "
            f"got shape {tuple(x.shape)}"
        )
    gamma, beta = _vector("gamma", gamma, x.shape[1]), _vector("beta", beta, x.shape[1])
    return torch.group_norm(x, groups, gamma, beta, scalars.zero_or_positive("epsilon", epsilon))


def batch_norm2d(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    epsilon: float,
    momentum: float,
    training: bool,
) -> Tensor:
    require_images("batch_norm2d", x)
    channels = x.shape[1]
    gamma, beta = _vector("gamma", gamma, channels), _vector("beta", beta, channels)
    mean = _vector("running_mean", running_mean.detach(), channels)
    variance = _vector("running_var", running_var.detach(), channels)
    epsilon = scalars.positive("epsilon", epsilon)
    momentum = scalars.fraction("momentum", momentum, allow_one=True)
    if training and x.numel() == channels:
        # One value a channel has no unbiased variance, which torch would store as NaN. The same
        # value twice has the same mean, and variance 0.
        twice = x.expand(2, -1, -1, -1)
        return F.batch_norm(twice, mean, variance, gamma, beta, True, momentum, epsilon)[:1]
    return torch.batch_norm(x, gamma, beta, mean, variance, training, momentum, epsilon, False)


def dropout(x: Tensor, probability: float, training: bool, seed: int) -> Tensor:
    probability, seed = scalars.fraction("probability", probability), scalars.seed(seed)
    if not training or probability == 0:
        return copy(x)
    return x * _random.dropout_mask(x.shape, seed, probability)


def embedding(indices: Tensor, weight: Tensor) -> Tensor:
    if weight.ndim != 2:
        raise ValueError(f"embedding weight must be rank 2, got shape {tuple(weight.shape)}")
    return F.embedding(read_indices("indices", indices, 0, weight.shape[0]), weight)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    causal: bool,
    drop: Callable[[Tensor], Tensor] | None,
) -> Tensor:
    """Attend over [batch, time, channels]. ``drop`` is the dropout on the attention weights."""
    batch, time, channels = query.shape
    query, key, value = (
        part.view(batch, time, heads, -1).transpose(1, 2) for part in (query, key, value)
    )
    if drop is None:
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=causal)
    else:
        # The fused kernel would draw its own mask.
        scores = (query * (1 / math.sqrt(channels // heads))) @ key.transpose(2, 3)
        if causal:
            scores += scores.new_full((time, time), -math.inf).triu_(1)
        attended = drop(scores.softmax(-1)) @ value
    return attended.transpose(1, 2).reshape(batch, time, channels)


def require_images(name: str, x: Tensor) -> None:
    if x.ndim != 4:
        raise ValueError(f"{name} expects NCHW input, got shape {tuple(x.shape)}")


def _require_fit(name: str, window: tuple[int, int], image: tuple[int, int]) -> None:
    if window[0] > image[0] or window[1] > image[1]:
        raise ValueError(
            f"{name} output would be empty: the window {window} must fit the image, got {image}"
        )


def _vector(name: str, values: Tensor, length: int, per: str = "input channel") -> Tensor:
    if values.numel() != length:
        raise ValueError(
            f"{name} must have one value per {per} ({length}), got shape {tuple(values.shape)}"
        )
    return values if values.ndim == 1 else values.reshape(length)
