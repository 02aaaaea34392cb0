"""Copying weights between a module and its twin: the same network, built from ``torch.nn``."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import nn

from .. import _checks as check
from .._tensor import Tensor
from .base import Module, members
from .dense import Embedding, Linear
from .images import Conv2d, DepthwiseSeparableConv2d
from .norms import BatchNorm2d, GroupNorm, LayerNorm
from .sequential import Sequential
from .twin_settings import require_same_settings

# The layers whose tensors have a layout of their own, and so match only each other.
_TWINS: dict[type[Module], type[nn.Module]] = {
    Linear: nn.Linear,
    Conv2d: nn.Conv2d,
    Embedding: nn.Embedding,
    LayerNorm: nn.LayerNorm,
    GroupNorm: nn.GroupNorm,
    BatchNorm2d: nn.BatchNorm2d,
}
_TORCH_CONTAINERS = (
    nn.Sequential,
    nn.ModuleList,
    nn.ModuleDict,
    nn.ParameterList,
    nn.ParameterDict,
)


class _Projection(NamedTuple):
    """One of the three linear maps that ``nn.MultiheadAttention`` packs into one weight."""

    weight: torch.Tensor
    bias: torch.Tensor


_Ours: TypeAlias = Module | Tensor
_Theirs: TypeAlias = nn.Module | _Projection | torch.Tensor
# A tensor's path, the tensor, and a view of its counterpart in the same shape and layout.
_Pair: TypeAlias = tuple[str, Tensor, torch.Tensor]


def copy_weights(
    source: Module | nn.Module, target: Module | nn.Module, *, strict: bool = True
) -> None:
    """Copy all weights from a module to its ``torch.nn`` twin or back, or raise and change none.

    Each layout is converted on the way, and running statistics are copied too. Parts with the same
    attribute name are paired, and the others in their order.

    Args:
        source: The module to read.
        target: The module to overwrite.
        strict: Refuse a twin whose settings give other outputs, such as another stride, number of
            heads, or activation in a chain. Settings are never copied.

    Raises:
        ValueError: The two differ in their layers, shapes or settings, or a value is not finite.

    Example:
        >>> import torch
        >>> from basalt_npu.runtime import Linear, copy_weights
        >>> layer, twin = Linear(2, 2), torch.nn.Linear(2, 2)
        >>> copy_weights(twin, layer)
        >>> torch.equal(layer.weight.to_torch(), twin.weight.T)
        True
    """
    if isinstance(source, Module) and isinstance(target, nn.Module):
        pairs = _pairs(type(source).__name__, source, target, strict)
        copies = [(path, ours.to_torch(), theirs) for path, ours, theirs in pairs]
    elif isinstance(source, nn.Module) and isinstance(target, Module):
        pairs = _pairs(type(target).__name__, target, source, strict)
        copies = [(path, theirs, ours.to_torch()) for path, ours, theirs in pairs]
    else:
        raise TypeError(
            "of source and target, one must be a Module and the other a torch.nn.Module, "
            f"got {type(source).__name__} and {type(target).__name__}"
        )
    checked = [(check.finite_floats(path, values), into) for path, values, into in copies]
    for array, into in checked:
        into.detach().copy_(torch.from_numpy(array))


def _pairs(path: str, ours: _Ours, theirs: _Theirs, strict: bool) -> Iterator[_Pair]:
    if isinstance(ours, Tensor) and isinstance(theirs, torch.Tensor):
        yield path, ours, _in_our_shape(path, ours, theirs)
        return
    if isinstance(ours, Tensor) or isinstance(theirs, torch.Tensor) or not _alike(ours, theirs):
        raise ValueError(
            f"{path} must be the same kind of layer in both, "
            f"got {type(ours).__name__} here and {type(theirs).__name__} in torch"
        )
    if isinstance(theirs, nn.Module) and (computed := _computed_tensors(theirs)):
        raise ValueError(
            f"{path} must hold its weights as parameters in torch, got {computed} computed from "
            "others: remove the pruning or weight normalisation first"
        )
    our_parts = _our_parts(ours)
    their_parts = _their_parts(theirs, our_parts)
    if len(our_parts) != len(their_parts):
        raise ValueError(
            f"{path} must have as many parts with weights in both, "
            f"got {list(our_parts)} here and {list(their_parts)} in torch"
        )
    for name, their_name in _match_names(our_parts, their_parts).items():
        yield from _pairs(f"{path}.{name}", our_parts[name], their_parts[their_name], strict)
    if strict and isinstance(theirs, nn.Module):
        require_same_settings(path, ours, theirs)


def _alike(ours: Module, theirs: nn.Module | _Projection) -> bool:
    if isinstance(theirs, _Projection):
        return isinstance(ours, Linear)
    return all(isinstance(ours, kind) == isinstance(theirs, twin) for kind, twin in _TWINS.items())


def _computed_tensors(twin: nn.Module) -> list[str]:
    """What a hook rebuilds before each call, from a parameter such as ``weight_orig``."""
    parameters = dict(twin.named_parameters(recurse=False))
    plain = (name for name, value in vars(twin).items() if isinstance(value, torch.Tensor))
    return [name for name in plain if f"{name}_orig" in parameters or f"{name}_v" in parameters]


def _match_names(ours: Mapping[str, _Ours], theirs: Mapping[str, _Theirs]) -> dict[str, str]:
    """Pair the parts that one attribute holds in both, and then the rest, each in their order."""
    matches: dict[str, str] = {}
    their_groups = _by_attribute(theirs)
    for attribute, names in _by_attribute(ours).items():
        if len(names) == len(their_groups[attribute]):
            matches.update(zip(names, their_groups[attribute], strict=True))
    our_rest = [name for name in ours if name not in matches]
    their_rest = [name for name in theirs if name not in matches.values()]
    # torch lists a module's own tensors before its children.
    our_rest.sort(key=lambda name: not isinstance(ours[name], Tensor))
    their_rest.sort(key=lambda name: not isinstance(theirs[name], torch.Tensor))
    return matches | dict(zip(our_rest, their_rest, strict=True))


def _by_attribute(names: Iterable[str]) -> dict[tuple[str, ...], list[str]]:
    """Group names that differ only by a position in a list, which layers without weights shift."""
    groups = defaultdict(list)
    for name in names:
        words = (word for word in name.split(".") if not word.isdigit())
        groups[tuple(words)].append(name)
    return groups


def _our_parts(module: Module) -> dict[str, _Ours]:
    """The tensors that ``module`` saves, and its children that have any. Chains are flattened."""
    names: dict[_Ours, str] = {}
    for name, member in members(module):
        if isinstance(module, Sequential):
            name = name.removeprefix("layer")  # torch names a chain's layers by position alone.
        if isinstance(member, (Sequential, DepthwiseSeparableConv2d)):
            for inner, part in _our_parts(member).items():
                names.setdefault(part, f"{name}.{inner}")
        elif isinstance(member, Tensor) or _our_parts(member):
            names.setdefault(member, name)
    saved = {tensor for _, tensor in module.named_parameters()}
    for name, value in vars(module).items():
        if isinstance(value, Tensor) and value in saved and not value.requires_grad:
            names.setdefault(value, name)
    return {name: part for part, name in names.items()}


def _their_parts(twin: nn.Module | _Projection, ours: Mapping[str, _Ours]) -> dict[str, _Theirs]:
    """The parameters of ``twin``, its children that have any, and the buffers in ``ours``."""
    if isinstance(twin, _Projection):
        return {"weight": twin.weight.T, "bias": twin.bias}
    parts: dict[str, _Theirs] = dict(twin.named_parameters(recurse=False))
    if isinstance(twin, nn.Linear) and "weight" in parts:
        parts["weight"] = twin.weight.T
    if isinstance(twin, nn.MultiheadAttention) and set(parts) == {"in_proj_weight", "in_proj_bias"}:
        projections = map(_Projection, twin.in_proj_weight.chunk(3), twin.in_proj_bias.chunk(3))
        parts = dict(zip(("query", "key", "value"), projections, strict=True))
    parts |= {name: value for name, value in twin.named_buffers(recurse=False) if name in ours}
    for name, child in twin.named_children():
        if isinstance(child, _TORCH_CONTAINERS):
            parts |= {f"{name}.{inner}": part for inner, part in _their_parts(child, {}).items()}
        elif list(child.parameters()):
            parts[name] = child
    return parts


def _in_our_shape(path: str, ours: Tensor, theirs: torch.Tensor) -> torch.Tensor:
    if theirs.shape == ours.shape or (theirs.ndim <= 1 and theirs.numel() == ours.size):
        return theirs.view(ours.shape)
    raise ValueError(
        f"{path} must have the same shape in both, once in the runtime's layout, "
        f"got {ours.shape} here and {tuple(theirs.shape)} in torch"
    )
