"""One step over some of an optimizer's parameters: check them all, run, then keep the books."""

from collections.abc import Iterable, MutableMapping
from typing import Any

import torch
from torch import Tensor

from basalt_npu.ops.backends import choose
from basalt_npu.optim import _placement, _run
from basalt_npu.optim._options import Options, read_options
from basalt_npu.optim._rounding import draw_seed, noise_key
from basalt_npu.optim._state import describe, new_state
from basalt_npu.optim._task import State, Task

_DTYPES = (*_run.DTYPES, torch.float64)
_PLAIN = (torch.nn.Parameter, Tensor)


class UnsupportedGradientError(RuntimeError, TypeError):
    """came-pytorch and torch's optimizers raise RuntimeError for a sparse gradient."""


class Step:
    """Collects tasks without changing any parameter or state, until ``run``."""

    def __init__(self, groups: list[dict[str, Any]], state: MutableMapping[Tensor, State]) -> None:
        self._groups = groups
        self._state = state
        self._together: list[Task] = []
        self._apart: list[Task] = []
        self._sharded: list[Task] = []
        self._seen: set[int] = set()
        self._can_raise = False

    def add(self, group_index: int, indices: Iterable[int]) -> None:
        group = self._groups[group_index]
        options = read_options(group)
        self._can_raise |= options.raise_nonfinite
        stochastic = options.stochastic_rounding
        if stochastic and group["rounding_seed"] is None:
            group["rounding_seed"] = draw_seed(group_index)
        native = options.backend in ("auto", "cpu")
        params, seen, states, dtypes = group["params"], self._seen, self._state, _run.DTYPES
        # With hundreds of small tensors this loop takes nearly as long as their arithmetic. So a
        # host parameter that has stepped before is left to the checks that the extension makes.
        # Its dtype and layout are tested here, or it would be refused anew at every step.
        for index in indices:
            param = params[index]
            grad = param.grad
            # Tied weights may be listed twice, but have one gradient and take one step.
            if grad is None or id(param) in seen:
                continue
            seen.add(id(param))
            state = states.get(param)
            key = 0
            if stochastic:
                key = noise_key(group["rounding_seed"], index, state["step"] if state else 0)
            task = tuple.__new__(Task, (param, grad, state, options, key, None))
            known = state and native and type(param) in _PLAIN and param.is_cpu
            if known and param.dtype in dtypes and param.is_contiguous():
                self._together.append(task)
            else:
                self._route(task)

    def _route(self, task: Task) -> None:
        """Check a task, see to its state, and queue it for the back end that can take it."""
        param, grad, options = task.param, task.grad, task.options
        self._check(param, grad, options)
        if _placement.is_dtensor(param):
            if not param.numel() or param.device_mesh.get_coordinate() is None:
                return
            tasks = self._sharded
        elif type(param) in _PLAIN and _run.needs_no_copy(task):
            tasks = self._together
        else:
            tasks = self._apart
        if not task.state:
            task = task._replace(state=new_state(param, options))
        elif task.state["exp_avg"].dtype is not options.momentum_dtype:
            task.state["exp_avg"] = task.state["exp_avg"].to(options.momentum_dtype)
        tasks.append(task)

    def _check(self, param: Tensor, grad: Tensor, options: Options) -> None:
        if grad.layout is not torch.strided:
            raise UnsupportedGradientError(
                f"CAME: {self._name(param)} needs a dense gradient, got a sparse one "
                f"({grad.layout}). For an Embedding, pass sparse=False"
            )
        if param.dtype not in _DTYPES or grad.dtype not in _DTYPES:
            raise UnsupportedGradientError(
                f"CAME: {self._name(param)} and its gradient must be float32, float16, bfloat16 "
                f"or float64, got {param.dtype} and {grad.dtype}"
            )
        if refusal := _placement.refusal(param):
            raise ValueError(f"CAME: {self._name(param)} {refusal}")
        if _placement.is_dtensor(param) and not (
            _placement.is_dtensor(grad) and grad.device_mesh == param.device_mesh
        ):
            raise ValueError(
                f"CAME: the gradient of {self._name(param)} must be a DTensor on the parameter's "
                f"mesh, got a {type(grad).__name__} that is not"
            )
        choose("CAME", options.backend, param.device.type)

    def _place(self, param: Tensor) -> tuple[dict[str, Any], int, int]:
        return next(
            (group, group_index, index)
            for group_index, group in enumerate(self._groups)
            for index, each in enumerate(group["params"])
            if each is param
        )

    def _name(self, param: Tensor) -> str:
        return describe(*self._place(param))

    def run(self) -> None:
        skipped = self._step_together()
        skipped += self._record(self._apart, _run.step_apart(self._apart))
        elsewhere = False
        if self._sharded:
            from basalt_npu.optim._sharded import step_sharded

            alarm = any(task.options.raise_nonfinite for task in skipped)
            more, elsewhere = step_sharded(self._sharded, alarm if self._can_raise else None)
            skipped += self._record(self._sharded, more)
        names = [self._name(task.param) for task in skipped if task.options.raise_nonfinite]
        if names or elsewhere:
            raise FloatingPointError(
                f"CAME: non-finite gradient for {', '.join(names) or 'a parameter on another rank'}"
                ". Such a parameter and its state are unchanged; the others have taken their step"
            )

    def _step_together(self) -> list[Task]:
        try:
            skipped = _run.step_together(self._together)
        except _run.REFUSALS:
            skipped = None
        if skipped is None:
            unchecked, self._together = self._together, []
            for task in unchecked:
                self._route(task)
            skipped = _run.step_together(self._together)
        return self._record(self._together, skipped)

    def _record(self, tasks: list[Task], skipped: list[Task]) -> list[Task]:
        """Count the steps that were taken and those that were skipped; return the latter."""
        for task in skipped:
            self._place(task.param)[0]["nonfinite_count"] += 1
        if skipped:
            left_out = set(map(id, skipped))
            tasks = [task for task in tasks if id(task) not in left_out]
        for task in tasks:
            state = task.state
            if not state["step"]:
                self._state[task.param] = state
            state["step"] += 1
        # Autograd cannot see a write through a raw pointer.
        torch.autograd.graph.increment_version([task.param for task in tasks])
        return skipped
