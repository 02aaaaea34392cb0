"""Which engine steps a slot, and the table in which ``explain`` shows that."""

from typing import NamedTuple

from basalt_npu._common.torch_private import has_own_dispatch, has_values
from basalt_npu.optim import engines
from basalt_npu.optim._slot import Slot
from basalt_npu.optim.engines import ENGINES, FALLBACK


class Route(NamedTuple):
    """A parameter's name, its engine, and why a faster one declined it, if one did."""

    name: str
    engine: str
    reason: str | None


class Explanation(list[Route]):
    """A list of routes that prints as a table."""

    def __repr__(self) -> str:
        rows = [("Parameter", "Engine", "Reason"), *self]
        name_width, engine_width = (max(len(row[at] or "") for row in rows) for at in (0, 1))
        return "\n".join(
            f"{name:<{name_width}}  {engine:<{engine_width}}  {reason or ''}".rstrip()
            for name, engine, reason in rows
        )


def route(slot: Slot, grad_class: type, name: str) -> Route:
    """Offer a slot to the engine that its back end stands for, and else to the ``torch`` engine.

    An engine that was asked for by name refuses tensors on another kind of device.
    """
    backend, param = slot.settings.backend, slot.param
    device_type = param.device.type
    engines.check_backend(backend)
    if backend == FALLBACK:
        return Route(name, FALLBACK, None)
    if backend in engines.AUTOMATIC:
        fitting = (each for each, row in ENGINES.items() if device_type in row.device_types)
        if (engine := next(fitting, None)) is None:
            return Route(name, FALLBACK, f"no fused engine serves the {device_type} device")
    elif not ENGINES[engine := backend].serves(device_type):
        if reason := engines.load(backend).unavailable_reason():
            raise RuntimeError(f"CAME: backend {backend!r} cannot run: {reason}")
        raise ValueError(
            f"CAME: backend {backend!r} needs tensors on the "
            f"{ENGINES[backend].device_types[0]}, got {name} on {param.device}"
        )

    if has_own_dispatch(param) or has_own_dispatch(grad_class) or not has_values(param):
        classes = f"a {type(param).__name__} with a {grad_class.__name__} for its gradient"
        if engine == backend and ENGINES[engine].device_types == ("cpu",):
            raise ValueError(
                f"CAME: backend {backend!r} needs plain tensors with real values, got {name} as "
                f'{classes}. Use "auto"'
            )
        return Route(
            name, FALLBACK, f"{engine} needs plain tensors with real values, got {classes}"
        )
    if slot.whole_sizes[2] and (reason := engines.load(engine).declines(slot)):
        return Route(name, FALLBACK, f"{engine} declined: {reason}")
    return Route(name, engine, None)
