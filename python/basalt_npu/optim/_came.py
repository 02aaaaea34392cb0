"""CAME as a torch optimizer."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from basalt_npu._common import torch_private
from basalt_npu.optim import _advice, _checks, _keywords, engines
from basalt_npu.optim._flat_plan import explain_partitions
from basalt_npu.optim._layout import State
from basalt_npu.optim._options import Group, drop_unstored_defaults, plain_values, read_options
from basalt_npu.optim._routing import Explanation
from basalt_npu.optim._state.saved import adopt, drop_unused_keys, plain_state_dict, state_version
from basalt_npu.optim._step import Stepper
from basalt_npu.optim._survey import Place, explain

Loss = TypeVar("Loss")


class CAME(Optimizer):
    """Confidence-guided Adaptive Memory Efficient optimization (Luo et al., arXiv 2307.02047).

    A drop-in for ``came_pytorch.CAME``. A matrix keeps its momentum and four float32 vectors: for
    float32 weights, half of Adam's state. Parameters may have any rank, layout and real dtype, and
    may be DTensors or lie under DeepSpeed ZeRO. Every option can also be set for a parameter group.

    Args:
        params: Parameters, named parameters, or groups of them.
        lr: Learning rate, a number or a one-element tensor. Without ``bias_correction``, a
            matrix's first step is about 11 times as large.
        eps: Added to the squared gradient, and to the squared residual.
        clip_threshold: Largest root mean square of a parameter's update, before momentum.
        betas: Decay of the momentum, of the second moment, and of the instability.
        weight_decay: Decoupled weight decay.
        bias_correction: Make up for averages that start at zero, so that steps have about the size
            of AdamW's and its learning rate carries over.
        stochastic_rounding: Round 16-bit weights up or down at random, so that changes below half
            a step of the dtype add up and are not lost.
        momentum_dtype: ``torch.float32``, ``torch.bfloat16`` or ``torch.int8``, or its name.
        factoring: For rank 3 and up. ``"last_two"`` factors each matrix in the last two axes, as
            came-pytorch does; ``"matrix"`` factors the first axis against all the others;
            ``"auto"`` takes, for each parameter, the one with the smaller state.
        nonfinite: What a gradient with NaN or inf does. ``"skip"`` leaves that parameter and its
            state as they are, warns, and adds to :attr:`nonfinite_count`. ``"raise"`` raises
            ``FloatingPointError`` in place of the warning. ``"propagate"`` lets it in.
        maximize: Climb the gradient.
        capturable: Let ``step`` be captured in a CUDA or NPU graph. ``lr`` must then be a tensor
            on the device.
        backend: The engine: ``"cpu"``, ``"triton"``, ``"npu"``, ``"emulator"``, ``"emulator:a2"``
            or ``"torch"``. ``"auto"`` goes by each parameter's device; see :meth:`explain`.
        others: Keywords of other optimizers, such as ``eps1``, ``fused`` or ``use_cautious``. Each
            is accepted where it asks for what this optimizer does, and otherwise refused.

    Example:
        >>> weight = torch.zeros(2, 3, requires_grad=True)
        >>> optimizer = CAME([weight], lr=1e-3)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> round(weight[0, 0].item(), 4)
        -0.0111
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        eps: Sequence[float] = (1e-30, 1e-16),
        clip_threshold: float = 1.0,
        betas: Sequence[float] = (0.9, 0.999, 0.9999),
        weight_decay: float = 0.0,
        *,
        bias_correction: bool = False,
        stochastic_rounding: bool = True,
        momentum_dtype: torch.dtype | str = torch.float32,
        factoring: Literal["last_two", "matrix", "auto"] = "last_two",
        nonfinite: Literal["propagate", "skip", "raise"] = "skip",
        maximize: bool = False,
        capturable: bool | None = False,
        backend: str = "auto",
        **others: Any,
    ) -> None:
        defaults: dict[str, Any] = {
            "lr": lr,
            "eps": eps,
            "clip_threshold": clip_threshold,
            "betas": betas,
            "weight_decay": weight_decay,
            "bias_correction": bias_correction,
            "stochastic_rounding": stochastic_rounding,
            "momentum_dtype": momentum_dtype,
            "factoring": factoring,
            "nonfinite": nonfinite,
            "maximize": maximize,
            "capturable": capturable,
            "backend": backend,
        }
        for key in others:
            if not _keywords.is_known(key):
                raise TypeError(f"CAME() got an unexpected keyword argument {key!r}")
        # Without a default lr, each group must bring its own.
        defaults = _normalised(defaults | others, needs_lr=lr is not None)
        self._start()
        self._is_constructing = True
        super().__init__(params, defaults)
        self._is_constructing = False
        for each in (self.defaults, *self.param_groups):
            _keywords.drop_idle(each, others)
        for advice in (
            _advice.about_weight_decay(self.defaults, self.param_groups),
            self._state_size.advice(),
        ):
            if advice:
                warnings.warn(advice, stacklevel=2)

    def _start(self) -> None:
        """Make what is neither saved nor copied."""
        self._stepper = Stepper()
        self._state_size = _advice.StateSize()
        self._is_constructing = False
        self._added_ids: set[int] = set()
        self._added_groups = 0
        # Set by step_during_backward when it steps. It says whether its hooks are still on.
        self._hooks_are_on: Callable[[], bool] | None = None

    def __getstate__(self) -> dict[str, Any]:
        self._stepper.finish(self.param_groups)
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of state version 1 can have this key, which nothing reads.
        super().__setstate__({k: v for k, v in state.items() if k != "unsettled_seeds"})
        # load_state_dict comes here too. Only a copy or a pickle has not been started.
        if "_stepper" not in vars(self):
            self._start()
            self._stepper.surveyor.added_shapes.update(_checks.shapes_of(self.param_groups))
            for group in self.param_groups:
                drop_unused_keys(group)
                self._stepper.partitions.add(group)

    @property
    def nonfinite_count(self) -> int:
        """How often a parameter has been left out of a step for its non-finite gradient."""
        self._stepper.finish(self.param_groups)
        return sum(group.get("nonfinite_count", 0) for group in self.param_groups)

    def explain(self) -> Explanation:
        """Say which engine steps each parameter, and why a faster one declined. Changes nothing.

        Returns:
            A list of rows with ``name``, ``engine`` and ``reason``, which prints as a table.

        Example:
            >>> CAME(torch.nn.Linear(4, 4).named_parameters(), lr=1e-3).explain()
            Parameter  Engine  Reason
            weight     cpu
            bias       cpu
        """
        partitions = self._stepper.partitions
        partitions.look(self.param_groups, self.state)
        if partitions.found:
            return explain_partitions(partitions)
        return explain(self.param_groups, [read_options(group) for group in self.param_groups])

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. One with options that cannot train is refused."""
        groups, group_index = self.param_groups, len(self.param_groups)
        # torch would compare the new group with every earlier one. It is shown an empty group,
        # with names if the others have them, and the parameters are compared below.
        self.param_groups = [{**first, "params": []} for first in groups[:1]]
        try:
            super().add_param_group(param_group)
        finally:
            self.param_groups = groups
        self._check_not_added(param_group["params"])
        normalised = _normalised(param_group)
        options = read_options(normalised)
        for index, param in enumerate(normalised["params"]):
            name = _checks.describe(normalised, group_index, index)
            _checks.check_parameter(param, options, name)
        param_group.clear()
        param_group.update(normalised, state_version=state_version(normalised))
        param_group.setdefault("nonfinite_count", 0)
        groups.append(param_group)
        self._added_ids.update(map(id, param_group["params"]))
        self._added_groups = len(groups)
        self._stepper.surveyor.added_shapes.update(_checks.shapes_of([param_group]))
        self._stepper.partitions.add(param_group)
        self._state_size.add(param_group)
        if not self._is_constructing and (advice := self._state_size.advice()):
            warnings.warn(advice, stacklevel=2)

    def _check_not_added(self, params: Sequence[Tensor]) -> None:
        ids = set(map(id, params))
        if ids & self._added_ids or self._added_groups != len(self.param_groups):
            # The groups may have been edited by hand since.
            self._added_ids = {id(p) for group in self.param_groups for p in group["params"]}
            if ids & self._added_ids:
                raise ValueError("some parameters appear in more than one parameter group")

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], Loss]) -> Loss: ...
    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:
        """Step every parameter that has a gradient. Return the closure's loss, if there is one."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._check_not_stepped_during_backward()
        self._step(None)
        return loss

    def _check_not_stepped_during_backward(self) -> None:
        """A loop that calls ``step`` expects the gradients to be there until then.

        Whether it accumulates, clips or unscales them cannot be seen, and each would do nothing.
        """
        if self._hooks_are_on is None:
            return
        params = (param for group in self.param_groups for param in group["params"])
        if self._hooks_are_on() or all(param.grad is None for param in params):
            raise RuntimeError(
                "CAME: step() must not be called after step_during_backward has taken the step and "
                "freed the gradients. Accumulating, clipping or unscaling them has had no effect. "
                "If the loop does that, leave out step_during_backward; if not, leave out step()"
            )
        self._hooks_are_on = None

    def step_parameter(self, p: Tensor, group: dict[str, Any], i: int | None = None) -> None:
        """Step one parameter as :meth:`step` would, for trainers that step during backward.

        Args:
            p: The parameter. Without a gradient, nothing happens.
            group: Its group, one of ``param_groups``.
            i: Its index in the group, which some trainers pass. It is not needed.
        """
        place = self._stepper.surveyor.locate(self.param_groups, p, group)
        if p.grad is not None:
            self._step(place)
        torch_private.note_that_it_has_stepped(self)

    def step_param(self, p: Tensor, group: dict[str, Any]) -> None:
        """:meth:`step_parameter`, under the name that other trainers call."""
        self.step_parameter(p, group)

    @torch_private.never_compiled
    def _step(self, only: Place | None) -> None:
        groups = self.param_groups
        lists = (group["params"] for group in (groups if only is None else [groups[only.group]]))
        if (first := next((params[0] for params in lists if params), None)) is not None:
            _checks.check_not_traced()
            with torch.no_grad(), torch_private.mode_of(first):
                self._stepper.step(groups, self.state, only)

    def state_dict(self) -> dict[str, Any]:
        """The state, with groups that hold only what JSON can, apart from a tensor ``lr``."""
        self._stepper.finish(self.param_groups)
        with self.register_state_dict_post_hook(
            lambda _, saved: plain_state_dict(saved, self.param_groups), prepend=True
        ):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class, of came-pytorch or of pytorch_optimizer.

        The state is copied and keeps its precision, whatever the parameters' dtypes. Saved options
        replace the current ones, except ``backend`` and ``capturable``, and they never switch off
        ``stochastic_rounding`` or relax ``nonfinite``. If both sides have the same parameter names,
        states go by name. Entries that a wrapper has added are kept.

        Raises:
            ValueError: The state does not fit. Nothing has changed then.
        """
        if not isinstance(state_dict, dict):
            raise TypeError(f"CAME: state_dict must be a dict, got {type(state_dict).__name__}")
        self._stepper.finish(self.param_groups)
        # torch would cast the state to each parameter's dtype. So it is taken out after the user's
        # last pre-hook, and put in before the user's first post-hook.
        adopted: dict[Tensor, State] = {}
        old_groups, partitions = self.param_groups, self._stepper.partitions
        partitions.look(old_groups, self.state)

        def take_out(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            states, rest = adopt(saved, self.param_groups, partitions.found)
            if states and not partitions.found:
                _checks.check_not_flattened(self.param_groups, self._stepper.surveyor.added_shapes)
            adopted.update(states)
            return rest

        def put_in(_: Optimizer) -> None:
            for param, state in adopted.items():
                self.state[param].update(state)
            partitions.replace_groups(old_groups, self.param_groups)
            self._stepper.forget_plans()

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_in, prepend=True),
        ):
            super().load_state_dict(state_dict)


def _normalised(group: Group, needs_lr: bool = True) -> Group:
    """Check a new group's options, and return them as they are stored."""
    group = _keywords.translated(group)
    values = plain_values(group if needs_lr else group | {"lr": 0.0})
    engines.check_backend(values["backend"])
    if all(0.5 <= each < 1 for each in values["eps"]):
        raise ValueError(
            f"CAME: eps must be far below 1, got eps={values['eps']}, which looks like Adam's "
            "betas. The third positional argument is eps here, so write "
            f"betas={(*values['eps'], 0.9999)}"
        )
    group["momentum_dtype"] = values["momentum_dtype"]
    drop_unstored_defaults(group)
    return group
