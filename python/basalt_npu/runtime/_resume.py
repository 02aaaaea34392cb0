"""What a checkpoint holds beside a module's values, and the names under which it holds that."""

import warnings
from collections.abc import Iterator, Mapping
from functools import partial

from ._checkpoint_file import Header
from ._modules.base import Module, saved_tensors, walk
from ._modules.elementwise import Dropout
from ._optimizer_base import Optimizer
from ._schedulers import LRScheduler, Schedule
from ._tensor import Tensor
from ._tensor_parts.base import is_parameter
from ._training_state import Assignment, TrainingState
from ._updates import Moments


def save(
    state: TrainingState, module: Module, optimizer: Optimizer | None, scheduler: LRScheduler | None
) -> None:
    """Put into ``state`` the shapes, and all that an exact resume needs beyond ``state_dict``."""
    tensors = saved_tensors(module)
    for name, tensor in tensors.items():
        state.put_shape(f"shape/{name}", tensor.shape)
        if (moments := tensor._storage.moments) is not None:
            moments.save(state.section("tensor_adam"), name)
    for path, dropout in _dropouts(module):
        dropout._save_training_state(state, path)
    if optimizer is not None:
        names, outside = _parameter_names(tensors, optimizer)
        for name, tensor in outside.items():
            state.put_shape(f"shape/{name}", tensor.shape)
            state.put_tensor(f"parameter/{name}", tensor.handle)
        optimizer._save_training_state(state, names)
    if scheduler is not None:
        _as_schedule(scheduler)._save_training_state(state)


def require_same_model(
    state: TrainingState, module: Module, targets: Mapping[str, Tensor], strict: bool
) -> None:
    """Refuse a file of another model, as far as its shapes tell. Java and 0.1.0 wrote none."""
    _require_shapes(state, targets)
    if strict and state.section("shape"):
        # Only files without shapes may leave a parameter out.
        loaded = set(targets.values())
        tensors = saved_tensors(module).items()
        missing = [name for name, one in tensors if is_parameter(one) and one not in loaded]
        if missing and not module.state_dict().keys().isdisjoint(missing):
            raise ValueError(f"state must hold every name of the module, but lacks {missing}")


def plan_restore(
    header: Header,
    state: TrainingState,
    targets: Mapping[str, Tensor],
    module: Module,
    optimizer: Optimizer | None,
    scheduler: LRScheduler | None,
    strict: bool,
) -> list[Assignment]:
    """Check ``state``, and change nothing yet. ``targets`` has the file's name for each tensor."""
    plan: list[Assignment] = []
    adam = state.section("tensor_adam")
    for name, tensor in targets.items():
        moments = Moments.read(adam, name, tensor.handle) if f"exp_avg/{name}" in adam else None
        plan.append(partial(setattr, tensor._storage, "moments", moments))
    for path, dropout in _dropouts(module):
        plan += dropout._plan_restore(state, path)
    if optimizer is not None:
        names, outside = _parameter_names(targets, optimizer)
        plan += optimizer._plan_restore(state, names, header.learning_rate, header.step)
        if "learning_rate" in state:  # The file was saved with an optimizer.
            plan += _plan_outside(state, outside, strict)
    if scheduler is not None:
        plan += _as_schedule(scheduler)._plan_restore(state)
    return plan


def _plan_outside(
    state: TrainingState, outside: Mapping[str, Tensor], strict: bool
) -> list[Assignment]:
    """The values of the optimizer's parameters that are not in the module."""
    _require_shapes(state, outside)
    values = state.section("parameter")
    if strict and state.section("shape") and set(values) != set(outside):
        raise ValueError(
            f"the optimizer's parameters outside the module must be the checkpoint's, "
            f"{list(values)} by their index, got {list(outside)}"
        )
    if missing := [name for name in outside if name not in values]:
        warnings.warn(
            f"the checkpoint lacks the optimizer's parameters {missing}, which are outside the "
            "module, so they keep their values",
            stacklevel=4,
        )
    return [
        partial(tensor._overwrite, values.tensor(name, tensor.shape))
        for name, tensor in outside.items()
        if name in values
    ]


def _require_shapes(state: TrainingState, tensors: Mapping[str, Tensor]) -> None:
    shapes = state.section("shape")
    for name, tensor in tensors.items():
        if name in shapes and (shape := shapes.shape(name)) != tensor.shape:
            raise ValueError(
                f"the checkpoint's {name!r} must have shape {tensor.shape}, got {shape}"
            )


def _parameter_names(
    named: Mapping[str, Tensor], optimizer: Optimizer
) -> tuple[list[str], dict[str, Tensor]]:
    """Each parameter's name, and those that the module lacks, which go by ``#`` and their index.

    State goes by name, so that the order of an optimizer's parameters does not matter.
    """
    known = {tensor: name for name, tensor in reversed(list(named.items()))}
    parameters = list(enumerate(optimizer.parameters))
    outside = {f"#{index}": tensor for index, tensor in parameters if tensor not in known}
    return [known.get(tensor, f"#{index}") for index, tensor in parameters], outside


def _dropouts(module: Module) -> Iterator[tuple[str, Dropout]]:
    for prefix, inner in walk(module):
        if isinstance(inner, Dropout):
            yield prefix.removesuffix("."), inner


def _as_schedule(scheduler: LRScheduler) -> Schedule:
    if not isinstance(scheduler, Schedule):
        raise TypeError(
            f"scheduler must be a StepLR or a CosineAnnealingLR, got {type(scheduler).__name__}"
        )
    return scheduler
