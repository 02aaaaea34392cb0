"""Which run of each parameter lies in each of DeepSpeed ZeRO's flat partitions.

ZeRO puts partitions in the place of an optimizer's parameters, and has no public way to tell what
they hold. This is the only module that reads its private attributes. It checks what it reads, and
refuses the whole job unless the runs cover every parameter exactly.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from basalt_npu.optim._layout import Shape
from basalt_npu.optim._sharding.runs import Run

# With parameter_alignment, stages 1 and 2 start each parameter at a multiple of this many bytes.
_ALIGNMENT = 16
_TENSOR_PARALLEL_MARKS = ("tensor_model_parallel", "model_parallel")

# Names a parameter by its group and its position there.
Describe = Callable[[int, int], str]


class Given(NamedTuple):
    """The parameters that a group was given, and what it holds now."""

    params: Sequence[Any]
    now: Sequence[Tensor]


class Partition(NamedTuple):
    """This rank's flat weights of one group or sub-group.

    Attributes:
        group: The place of its group among those that were given.
        runs: One for each parameter, in the group's order.
        accelerator: This rank's device, which is not that of an offloaded partition.
    """

    flat: Tensor
    group: int
    runs: tuple[Run, ...]
    ranks: dist.ProcessGroup
    accelerator: torch.device


class _UnknownLayoutError(Exception):
    pass


def whole_shape(param: Tensor) -> Shape:
    """A parameter's shape, also while stage 3 keeps its elements elsewhere."""
    return tuple(getattr(param, "ds_shape", param.shape))


def is_emptied(param: Tensor) -> bool:
    """Whether stage 3 has taken over this parameter's elements."""
    return hasattr(param, "ds_shape")


def partitions(given: Sequence[Given], describe: Describe) -> list[Partition]:
    """All partitions that ZeRO has made of these groups; none if it has not taken them over."""
    replaced = {group: each for group, each in enumerate(given) if _is_replaced(each)}
    try:
        for each in replaced.values():
            if stage3 := getattr(each.params[0], "_z3_optimizer", None):
                return list(_of_stage_3(stage3, given, describe))
        return [
            _of_stages_1_and_2(each, group, describe)
            for group, each in replaced.items()
            if any(hasattr(param, "_dp_group") for param in each.params)
        ]
    except (_UnknownLayoutError, AttributeError, LookupError) as error:
        import deepspeed

        raise ValueError(
            f"CAME does not know this layout of DeepSpeed {deepspeed.__version__}'s partitions: "
            f"{error}. Give CAME every parameter through its constructor or add_param_group, leave "
            "their data where DeepSpeed puts it, and use DeepSpeed 0.20; or shard the model with "
            "torch.distributed.fsdp.fully_shard (FSDP2)"
        ) from error


def _is_replaced(given: Given) -> bool:
    """Whether a group holds nothing but new vectors. At stage 3 it is empty between steps."""
    if given.now is given.params or not given.params:
        return False
    old = set(map(id, given.params))
    return all(each.dim() == 1 and id(each) not in old for each in given.now)


def _of_stages_1_and_2(given: Given, group: int, describe: Describe) -> Partition:
    """The model's parameters are views of one buffer, of which each rank has an equal part.

    Their places in it are read from the views. DeepSpeed's own record of them, ``_hp_mapping``, is
    wrong under ``round_robin_gradients``.
    """
    if len(given.now) != 1:
        raise _UnknownLayoutError(f"a group should have one partition, not {len(given.now)}")
    flat, marked = given.now[0], [param for param in given.params if hasattr(param, "_dp_group")]
    # A frozen parameter may bear the marks of an earlier job.
    example = max(marked, key=lambda param: param.requires_grad)
    buffer, ranks = example.untyped_storage(), example._dp_group
    members = {}
    for position, param in enumerate(given.params):
        if param.numel() and param.untyped_storage().data_ptr() == buffer.data_ptr():
            members[position] = param
        elif param.numel() and param.requires_grad and hasattr(param, "_dp_group"):
            raise _UnknownLayoutError(
                f"{describe(group, position)} lies outside its group's buffer"
            )
    length, total = len(flat), len(flat) * ranks.size()
    # A parameter that fills the buffer is not copied, so it may lie within a larger storage.
    origin = example.storage_offset() if example.numel() == total else 0
    runs, end = [], 0
    for position, param in sorted(members.items(), key=lambda each: each[1].storage_offset()):
        name = describe(group, position)
        _refuse_other_parallelism(name, param, ranks)
        at = param.storage_offset() - origin
        padding = -end % (_ALIGNMENT // param.element_size())
        if at not in (end, end + padding) or not param.is_contiguous():
            raise _UnknownLayoutError(f"{name} should start at element {end}, but starts at {at}")
        offset = max(at - ranks.rank() * length, 0)
        runs.append(_run(position, tuple(param.shape), -at, length, ranks.rank(), offset))
        end = at + param.numel()
    if total != end + -end % (2 * ranks.size()):
        raise _UnknownLayoutError(f"a group has {end} elements, but its partitions have {total}")
    return Partition(flat, group, tuple(sorted(runs)), ranks, _accelerator())


def _of_stage_3(stage3: Any, given: Sequence[Given], describe: Describe) -> Iterator[Partition]:
    """Each rank has an equal part of each parameter. A sub-group's parts lie one after another."""
    if stage3.swap_optimizer or (stage3.offload_optimizer and stage3.partial_offload != 1):
        raise ValueError(
            "CAME: DeepSpeed must keep the whole optimizer in memory, on one kind of device, but "
            "it offloads to NVMe or only in part. In offload_optimizer, set device to 'cpu' and "
            "leave out ratio"
        )
    places = {
        id(param): (group, position)
        for group, each in enumerate(given)
        for position, param in enumerate(each.params)
    }
    sub_groups = zip(stage3.fp16_groups, stage3.fp32_partitioned_groups_flat, strict=True)
    for index, (params, flat) in enumerate(sub_groups):
        runs, end, ranks = [], 0, params[0].ds_process_group
        for param in params:
            shape = whole_shape(param)
            if id(param) not in places:
                raise _UnknownLayoutError(f"CAME was not given a parameter of shape {shape}")
            group, position = places[id(param)]
            name = describe(group, position)
            _refuse_other_parallelism(name, param, ranks)
            length = -(-math.prod(shape) // ranks.size())
            place = list(stage3.grad_position[stage3.get_param_id(param)])
            if place != [index, end, length] or param.ds_process_group is not ranks:
                raise _UnknownLayoutError(
                    f"the sub-group, offset and length of {name} should be "
                    f"{[index, end, length]}, but are {place}"
                )
            runs.append(_run(position, shape, 0, length, ranks.rank(), end))
            end += length
        if flat.shape != (end,):
            raise _UnknownLayoutError(f"a partition should have {end} elements, not {flat.numel()}")
        yield Partition(flat, group, tuple(runs), ranks, _accelerator())


def _run(position: int, shape: Shape, first: int, length: int, rank: int, offset: int) -> Run:
    """A rank's run, where each holds ``length`` elements, from the element ``first`` on."""
    size = math.prod(shape)
    start, stop = (min(max(first + each * length, 0), size) for each in (rank, rank + 1))
    cuts = tuple(range(first % length or length, size, length))
    return Run(position, shape, start, stop, offset if stop > start else 0, cuts)


def _refuse_other_parallelism(name: str, param: Any, ranks: dist.ProcessGroup) -> None:
    """Refuse a parameter of which ranks outside ZeRO's group hold other parts."""
    from deepspeed.utils import bwc, groups

    if ranks.size() == dist.get_world_size():
        return
    is_expert = not getattr(param, "allreduce", True)
    is_marked = any(getattr(param, mark, False) for mark in _TENSOR_PARALLEL_MARKS)
    if is_expert or is_marked or bwc.bwc_tensor_model_parallel_world_size(groups.mpu) > 1:
        kind, option = ("expert", "ep_size") if is_expert else ("tensor", "autotp_size")
        raise ValueError(
            f"CAME: {name} is under DeepSpeed's {kind} parallelism, which CAME cannot combine with "
            f"ZeRO. Use a degree ({option}) of 1, or shard the model with "
            "torch.distributed.fsdp.fully_shard (FSDP2) and DTensors"
        )


def _accelerator() -> torch.device:
    from deepspeed.accelerator import get_accelerator

    return torch.device(get_accelerator().current_device_name())
