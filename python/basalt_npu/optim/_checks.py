"""Why CAME cannot step a parameter, said before anything has changed."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from basalt_npu._common import torch_private
from basalt_npu.optim._layout import Shape, layout_of
from basalt_npu.optim._options import Group, Options, Settings
from basalt_npu.optim._sharding import deepspeed, mesh

_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def describe(group: Mapping[str, Any], group_index: int, index: int) -> str:
    """Name a parameter for an error message."""
    param, names = group["params"][index], group.get("param_names", ())
    shape = "unknown" if is_lazy(param) else deepspeed.whole_shape(param)
    if len(names) == len(group["params"]):
        return f"parameter {names[index]!r} (shape {shape})"
    return f"parameter {index} of group {group_index} (shape {shape})"


def check_parameter(param: Tensor, options: Options, name: str) -> None:
    """Refuse a parameter that cannot be trained with these options, or as it is distributed."""
    if is_lazy(param):  # It is checked at its first step, when it has a shape.
        return
    if torch_private.is_flattened_by_fsdp1(param):
        raise ValueError(
            f"CAME: {name} was flattened by FullyShardedDataParallel (FSDP1), which hides the rows "
            "and columns that CAME factors. Shard the model with "
            "torch.distributed.fsdp.fully_shard instead"
        )
    check_betas(deepspeed.whole_shape(param), options, name)
    if mesh.is_dtensor(param):
        _check_placements(param, options.settings, name)
    elif hasattr(param, "local_shards"):
        raise ValueError(
            f"CAME: {name} is a ShardedTensor, which is not supported. Make it a DTensor instead"
        )


def check_betas(shape: Shape, options: Options, name: str) -> None:
    if len(shape) >= 2 and not options.numbers.can_step_matrices:
        raise ValueError(
            f"CAME: betas[0] must be at least 1e-4 for a matrix such as {name}, got "
            f"{options.numbers.beta1}. Without momentum there is no residual, and the step would "
            "be divided by the root of eps[1] alone"
        )


def _check_placements(param: Any, settings: Settings, name: str) -> None:
    layout = layout_of(param.shape, settings.factoring, settings.momentum_dtype)
    for dim, placement in enumerate(param.placements):
        axis = torch_private.sharded_axis(placement)
        if axis is None and not placement.is_replicate():
            raise ValueError(
                f"CAME: {name} has the placement {placement!r}, but only Shard and Replicate are "
                "supported. Redistribute it to those before making the optimizer"
            )
        cuts_rows_apart = axis is not None and axis >= layout.first_col_axis
        if (
            layout.momentum_dtype == torch.int8
            and cuts_rows_apart
            and param.device_mesh.size(dim) > 1
        ):
            raise ValueError(
                f"CAME: {name} has the placement {placement!r}, but int8 momentum needs shards of "
                'whole rows. Put it in a group with momentum_dtype="bfloat16" or "float32"'
            )


def check_not_freed(tensor: Tensor, what: str) -> None:
    """Refuse a tensor whose storage has been resized to nothing, as offloading does."""
    has_memory = torch_private.has_values(tensor) and not torch_private.has_own_dispatch(tensor)
    if has_memory and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"CAME: {what} has no memory: its storage was freed")


def check_gradient(param: Tensor, grad: Tensor, name: str) -> None:
    """Refuse a parameter and a gradient that no engine can read or write."""
    if deepspeed.is_emptied(param):
        raise ValueError(
            f"CAME: {name} is divided among the ranks by DeepSpeed ZeRO stage 3, so its engine "
            "must take the step. Pass this optimizer to deepspeed.initialize"
        )
    for tensor, what in ((grad, "gradient"), (param, "tensor")):
        if tensor.layout is not torch.strided:
            raise RuntimeError(
                f"CAME: {name} needs a dense {what}, got a sparse one ({tensor.layout}). "
                "For an Embedding, pass sparse=False"
            )
    if param.dtype not in _DTYPES or grad.dtype not in _DTYPES:
        raise RuntimeError(
            f"CAME: {name} and its gradient must be float32, float16, bfloat16 or float64, "
            f"got {param.dtype} and {grad.dtype}"
        )
    if mesh.is_dtensor(param) != mesh.is_dtensor(grad) or (
        mesh.is_dtensor(param) and mesh.is_dtensor(grad) and grad.device_mesh != param.device_mesh
    ):
        raise ValueError(
            f"CAME: the gradient of {name} must be a DTensor on the parameter's mesh if, and only "
            f"if, the parameter is a DTensor; got a {type(grad).__name__} that is not so"
        )
    if grad.shape != param.shape or grad.device != param.device:
        raise ValueError(
            f"CAME: the gradient of {name} must have its shape and lie on {param.device}, "
            f"got shape {tuple(grad.shape)} on {grad.device}"
        )
    mine = mesh.local(param)
    check_not_freed(mine, name)
    check_not_freed(mesh.local(grad), f"the gradient of {name}")
    if _overlaps_itself(mine):
        raise ValueError(
            f"CAME: the elements of {name} must not share memory, got the strides {mine.stride()}"
        )


def _overlaps_itself(tensor: Tensor) -> bool:
    """Whether an axis steps by less than the finer axes span, as that of an expanded view does."""
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return bool(tensor.numel())
        span += (size - 1) * stride
    return False


def shapes_of(groups: Iterable[Group]) -> Counter[Shape]:
    params = (param for group in groups for param in group["params"])
    return Counter(deepspeed.whole_shape(param) for param in params if not is_lazy(param))


def check_not_flattened(groups: Sequence[Group], added: Counter[Shape]) -> None:
    """Refuse flat vectors that a trainer has put in place of the parameters that were added.

    Swapping in parameters of the same shapes is fine, and so is adding, removing or resizing some.
    """
    current = shapes_of(groups)
    lost, gained = added - current, current - added
    if not gained or any(len(shape) != 1 for shape in gained):
        return
    if any(len(shape) > 1 for shape in lost) or lost.total() > gained.total():
        raise ValueError(
            f"CAME: parameters such as one of shape {max(lost, key=len)} were replaced by flat "
            f"vectors such as one of shape {next(iter(gained))}. Megatron's distributed optimizer "
            "does that, which hides the rows and columns that CAME factors. Shard the model with "
            "torch.distributed.fsdp.fully_shard (FSDP2) instead; or with DeepSpeed ZeRO, by "
            "passing this optimizer itself to deepspeed.initialize"
        )


def check_not_traced() -> None:
    """Refuse a step that a tracer is recording. Under some, even reading a shape fails."""
    if recorder := torch_private.graph_recorder():
        raise cannot_be_recorded(
            recorder, "a replay would freeze the step count, the learning rate and the noise"
        )


def cannot_be_recorded(recorder: str, reason: str) -> RuntimeError:
    return RuntimeError(
        f"CAME: this step cannot be recorded by {recorder}, because {reason}. It can be taken "
        "outside the graph"
    )
