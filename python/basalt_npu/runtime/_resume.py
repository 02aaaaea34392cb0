"""Which objects have training state, and the names under which a checkpoint holds it."""

from collections.abc import Iterable, Iterator

from ._checkpoint_file import Header
from ._modules.base import Module, walk
from ._modules.elementwise import Dropout
from ._optimizer_base import Optimizer
from ._schedulers import LRScheduler, Schedule
from ._tensor import Tensor
from ._training_state import Assignment, TrainingState


def save(
    state: TrainingState, module: Module, optimizer: Optimizer | None, scheduler: LRScheduler | None
) -> None:
    """Put into ``state`` all that an exact resume needs beyond the module's tensors."""
    for path, dropout in _dropouts(module):
        dropout._save_training_state(state, path)
    if optimizer is not None:
        optimizer._save_training_state(
            state, _parameter_names(module.named_parameters(), optimizer)
        )
    if scheduler is not None:
        _as_schedule(scheduler)._save_training_state(state)


def plan_restore(
    header: Header,
    state: TrainingState,
    named: Iterable[tuple[str, Tensor]],
    module: Module,
    optimizer: Optimizer | None,
    scheduler: LRScheduler | None,
) -> list[Assignment]:
    """Check ``state``, and change nothing yet. ``named`` has the file's name for each tensor."""
    plan: list[Assignment] = []
    for path, dropout in _dropouts(module):
        plan += dropout._plan_restore(state, path)
    if optimizer is not None:
        names = _parameter_names(named, optimizer)
        plan += optimizer._plan_restore(state, names, header.learning_rate, header.step)
    if scheduler is not None:
        plan += _as_schedule(scheduler)._plan_restore(state)
    return plan


def _parameter_names(named: Iterable[tuple[str, Tensor]], optimizer: Optimizer) -> list[str]:
    """State goes by name, so that the order of an optimizer's parameters does not matter."""
    names = {tensor: name for name, tensor in reversed(list(named))}
    return [names.get(tensor, f"#{index}") for index, tensor in enumerate(optimizer.parameters)]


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
