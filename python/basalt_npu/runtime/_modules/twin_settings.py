"""Comparing what, beside their weights, makes a module and its torch twin compute the same."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .attention import MultiheadAttention, SelfAttention, TransformerBlock
from .base import Module
from .elementwise import Activation, Dropout
from .images import Conv2d, DepthwiseSeparableConv2d, Flatten, MaxPool2d
from .layer import Container
from .norms import BatchNorm2d, GroupNorm, LayerNorm
from .sequential import Sequential

# A setting's name in torch, the value that matches the runtime's module, and the twin's value.
_Setting = tuple[str, object, object]

_PLAIN_ACTIVATIONS = {nn.ReLU: "relu", nn.SiLU: "silu", nn.Sigmoid: "sigmoid", nn.Tanh: "tanh"}
_WEIGHTED = "a layer with weights"


def require_same_settings(path: str, ours: Module, theirs: nn.Module) -> None:
    """Refuse a twin that would give other outputs with the same weights."""
    differences = [
        f"{name}={wanted!r}, got {got!r}"
        for name, wanted, got in _settings(ours, theirs)
        if wanted != got
    ]
    if differences:
        raise ValueError(
            f"{path} computes something else than its twin, which must have "
            f"{'; '.join(differences)}. Build the twin with these settings, or call "
            "copy_weights(source, target, strict=False) to copy the weights anyway"
        )


def _settings(ours: Module, theirs: nn.Module) -> Iterator[_Setting]:
    def attributes(**wanted: object) -> Iterator[_Setting]:
        return ((name, value, getattr(theirs, name)) for name, value in wanted.items())

    if isinstance(ours, Conv2d) and isinstance(theirs, nn.Conv2d):
        yield from attributes(stride=ours._stride, dilation=ours._dilation, groups=ours.groups)
        yield "padding", ours._padding, _padding(theirs)
        if any(ours._padding):
            yield from attributes(padding_mode="zeros")
        if ours._java_layout and ours.groups == 1 and ours._dilation == (1, 1):
            yield "java_layout", True, False
    elif isinstance(ours, (LayerNorm, GroupNorm, BatchNorm2d)):
        yield from attributes(eps=ours.epsilon)
        if isinstance(ours, GroupNorm):
            yield from attributes(num_groups=ours.num_groups)
    elif isinstance(theirs, nn.Embedding):
        yield from attributes(max_norm=None)
    elif isinstance(theirs, nn.MultiheadAttention):
        if isinstance(ours, (SelfAttention, MultiheadAttention)):
            yield from attributes(num_heads=ours._heads, batch_first=True, add_zero_attn=False)
    elif isinstance(ours, TransformerBlock) and isinstance(theirs, nn.TransformerEncoderLayer):
        yield from attributes(norm_first=True)
        if not _is_tanh_gelu(theirs.activation):
            yield "activation", nn.GELU("tanh"), theirs.activation
    elif _is_plain_chain(ours) and _is_plain_chain(theirs):
        wanted, got = list(_our_chain(ours)), list(_their_chain(theirs))
        if None not in (*wanted, *got):
            yield "layers", wanted, got
    else:
        # Chains within a module of the user's own, which are flattened when the weights are paired.
        for name, child in theirs.named_children():
            chain: Any = getattr(ours, name, None)
            if _is_plain_chain(chain) and _is_plain_chain(child):
                for setting, ours_has, theirs_has in _settings(chain, child):
                    yield f"{name}.{setting}", ours_has, theirs_has


def _padding(conv: nn.Conv2d) -> tuple[float, ...]:
    if not isinstance(conv.padding, str):
        return conv.padding
    spans = (d * (k - 1) for d, k in zip(conv.dilation, conv.kernel_size, strict=True))
    return tuple(span / 2 if conv.padding == "same" else 0 for span in spans)


def _is_tanh_gelu(function: Callable[[torch.Tensor], torch.Tensor]) -> bool:
    """By its values, since it may be a module, a partial or a lambda."""
    x = torch.linspace(-4, 4, 33, dtype=torch.float32, device="cpu")
    return torch.allclose(function(x.clone()), F.gelu(x, approximate="tanh"), atol=1e-6)


def _is_plain_chain(module: Any) -> bool:
    return getattr(type(module), "forward", None) in (Sequential.forward, nn.Sequential.forward)


def _our_chain(module: Any) -> Iterator[str | None]:
    """A word for each layer that acts in inference. None is a user's, which may do anything."""
    if _is_plain_chain(module):
        for layer in module:
            yield from _our_chain(layer)
    elif isinstance(module, Container) or not module.forward.__module__.startswith("basalt_npu."):
        yield None
    elif isinstance(module, DepthwiseSeparableConv2d):
        yield from (_WEIGHTED, _WEIGHTED)
    elif module.named_parameters():
        yield _WEIGHTED
    elif not isinstance(module, (Dropout, Flatten)):
        yield repr(module)


def _their_chain(module: Any) -> Iterator[str | None]:
    """The same words for torch's layers. One with no counterpart keeps its own ``repr``."""
    if _is_plain_chain(module):
        for layer in module:
            yield from _their_chain(layer)
    elif isinstance(module, nn.TransformerEncoder):
        yield from [_WEIGHTED] * (len(module.layers) + (module.norm is not None))
    elif not type(module).forward.__module__.startswith("torch."):
        yield None
    elif list(module.parameters()):
        yield _WEIGHTED
    elif not isinstance(module, (nn.Dropout, nn.Dropout2d, nn.Flatten, nn.Identity)):
        yield repr(_counterpart(module) or module)


def _counterpart(layer: Any) -> Module | None:
    if type(layer) in _PLAIN_ACTIVATIONS:
        return Activation(_PLAIN_ACTIVATIONS[type(layer)])
    if isinstance(layer, nn.GELU) and layer.approximate == "tanh":
        return Activation("gelu")
    if isinstance(layer, nn.LeakyReLU):
        return Activation("leaky_relu", layer.negative_slope)
    if isinstance(layer, nn.ELU):
        return Activation("elu", layer.alpha)
    if isinstance(layer, nn.MaxPool2d) and not layer.ceil_mode:
        plain = layer.padding in (0, (0, 0)) and layer.dilation in (1, (1, 1))
        return MaxPool2d(layer.kernel_size, stride=layer.stride) if plain else None
    return None
