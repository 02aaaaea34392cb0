"""CAME as a torch optimizer."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from basalt_npu._common import torch_private
from basalt_npu.optim import _advice, _checks, _foreign, _seeds
from basalt_npu.optim._options import drop_unstored_defaults, read_options
from basalt_npu.optim._plan import History, Place, Plan
from basalt_npu.optim._state_dict import adopt, plain_state_dict, state_version
from basalt_npu.optim._step import Step
from basalt_npu.optim._task import State

Loss = TypeVar("Loss")


class CAME(Optimizer):
    """Confidence-guided Adaptive Memory Efficient optimization (Luo et al., arXiv 2307.02047).

    A drop-in for ``came_pytorch.CAME``. A matrix keeps its momentum and four float32 vectors: for
    float32 weights, half of Adam's state. Parameters may have any rank, layout and real dtype, and
    may be DTensors. Every option can also be set for a parameter group.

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
        nonfinite: What a gradient with NaN or inf does. ``"propagate"`` lets it into the weights.
            ``"skip"`` leaves that parameter and its state as they are, and adds to
            :attr:`nonfinite_count`. ``"raise"`` does that, then raises ``FloatingPointError``.
        maximize: Climb the gradient.
        backend: ``"cpu"``, ``"torch"``, ``"compiled"``, ``"npu"``, ``"emulator"`` or
            ``"emulator:a2"``. ``"auto"`` goes by each parameter's device.
        fused: True takes ``"compiled"`` where ``"auto"`` would take ``"torch"``.
        eps1: ``eps[0]``, under the name that pytorch_optimizer gives it.
        eps2: ``eps[1]``, likewise.
        foreach: Has no effect, since small tensors always step together.
        capturable: Must be False or None.
        differentiable: Must be False or None.

    Example:
        >>> weight = torch.zeros(2, 3, requires_grad=True)
        >>> optimizer = CAME([weight], lr=1e-3)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> round(weight[0, 0].item(), 4)
        -0.0111
    """

    # The names under which fairseq and came-pytorch ask.
    supports_memory_efficient_fp16 = True
    supports_flat_params = False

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
        stochastic_rounding: bool = False,
        momentum_dtype: torch.dtype | str = torch.float32,
        factoring: Literal["last_two", "matrix", "auto"] = "last_two",
        nonfinite: Literal["propagate", "skip", "raise"] = "propagate",
        maximize: bool = False,
        backend: str = "auto",
        fused: bool | None = None,
        eps1: float | None = None,
        eps2: float | None = None,
        foreach: bool | None = None,
        capturable: bool | None = None,
        differentiable: bool | None = None,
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
            "backend": backend,
        }
        unstored = {"foreach": foreach, "capturable": capturable, "differentiable": differentiable}
        defaults |= {"fused": fused, "eps1": eps1, "eps2": eps2, **unstored}
        # Without a default lr, each group must bring its own.
        _normalise(defaults, needs_lr=lr is not None)
        self._history = History()
        self._warn_of_state_size = False
        super().__init__(params, {k: v for k, v in defaults.items() if k not in unstored})
        for advice in (
            _advice.about_weight_decay(self.defaults, self.param_groups),
            _advice.about_eps(self.defaults),
        ):
            if advice:
                warnings.warn(advice, stacklevel=2)
        self._warn_of_state_size = True
        self._advise_on_state_size()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "unsettled_seeds": self._history.unsettled_seeds}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # load_state_dict comes here too. Only a copy or a pickle has no history yet.
        state = dict(state)
        unsettled_seeds = dict(state.pop("unsettled_seeds", {}))
        super().__setstate__(state)
        if "_history" not in vars(self):
            self._history = History(_checks.shapes_of(self.param_groups), unsettled_seeds)
            self._warn_of_state_size = False

    @property
    def nonfinite_count(self) -> int:
        """How often a parameter has been left out of a step for its non-finite gradient."""
        return sum(group.get("nonfinite_count", 0) for group in self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group. One with options that cannot train is refused."""
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        group_index = len(self.param_groups)
        _normalise(group)
        options = read_options(group)
        for index, param in enumerate(group["params"]):
            _checks.check_parameter(param, options, _checks.describe(group, group_index, index))
        group["state_version"] = state_version(options)
        group.setdefault("nonfinite_count", 0)
        # Drawn now, so that the order in which parameters step cannot change the stream.
        if group.setdefault("rounding_seed", None) is None and options.stochastic_rounding:
            seed = group["rounding_seed"] = _seeds.draw_seed()
            self._history.unsettled_seeds[group_index] = seed
        self._history.shapes += _checks.shapes_of([group])
        self.param_groups.append(group)
        self._advise_on_state_size()

    def _advise_on_state_size(self) -> None:
        if self._warn_of_state_size and (advice := _advice.about_state_size(self.param_groups)):
            self._warn_of_state_size = False
            warnings.warn(advice, stacklevel=3)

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
        self._step(None)
        return loss

    def step_parameter(self, p: Tensor, group: dict[str, Any], i: int | None = None) -> None:
        """Step one parameter as :meth:`step` would, for trainers that step during backward.

        Args:
            p: The parameter. Without a gradient, nothing happens.
            group: Its group, one of ``param_groups``.
            i: Its index in the group, which some trainers pass. It is not needed.
        """
        self._step(self._locate(p, group))
        torch_private.note_that_it_has_stepped(self)

    def step_param(self, p: Tensor, group: dict[str, Any]) -> None:
        """:meth:`step_parameter`, under the name that other trainers call."""
        self.step_parameter(p, group)

    def _locate(self, param: Tensor, group: dict[str, Any]) -> Place:
        # The list of parameters marks a group: load_state_dict replaces the dicts, not the lists.
        params = group["params"]
        indices = self._history.positions
        index = indices.get(id(param), len(params))
        if index >= len(params) or params[index] is not param:
            indices.update({id(each): at for at, each in reversed(list(enumerate(params)))})
            index = indices.get(id(param), len(params))
        if index < len(params) and params[index] is param:
            for group_index, each in enumerate(self.param_groups):
                if each["params"] is params:
                    return group_index, index
        raise ValueError(
            "CAME: group must be the one of this optimizer's param_groups that holds p, "
            f"but it is not for this p of shape {tuple(param.shape)}"
        )

    @torch_private.never_compiled
    def _step(self, only: Place | None) -> None:
        groups = self.param_groups
        first = next((group["params"][0] for group in groups if group["params"]), None)
        if first is not None:
            _checks.check_not_traced()
            with torch.no_grad(), torch_private.mode_of(first):
                plan = Plan(groups, self.state, self._history, only)
                self._store_seeds(plan.seeds)
                Step(plan, groups, self.state).run()

    def _store_seeds(self, seeds: dict[int, int]) -> None:
        for group_index, seed in seeds.items():
            self.param_groups[group_index]["rounding_seed"] = seed
            self._history.unsettled_seeds.pop(group_index, None)

    def state_dict(self) -> dict[str, Any]:
        """The state, with groups that hold only what JSON can, apart from a tensor ``lr``."""
        if _seeds.has_other_ranks():  # A run that resumes from here must get this run's seeds.
            self._store_seeds(
                {
                    index: _seeds.settle_seed(group, index, drawn)
                    for index, drawn in self._history.unsettled_seeds.items()
                    for group in self.param_groups[index : index + 1]
                    if group["rounding_seed"] == drawn
                }
            )
        with self.register_state_dict_post_hook(
            lambda _, saved: plain_state_dict(saved, self.param_groups), prepend=True
        ):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state of this class, of came-pytorch or of pytorch_optimizer.

        The state is copied and keeps its precision, whatever the parameters' dtypes. Saved options
        replace the current ones, except ``backend``. Entries that a wrapper has added are kept.

        Raises:
            ValueError: The state does not fit. Nothing has changed then.
        """
        if not isinstance(state_dict, dict):
            raise TypeError(f"CAME: state_dict must be a dict, got {type(state_dict).__name__}")
        # torch would cast the state to each parameter's dtype. So it is taken out after the user's
        # last pre-hook, and put in before the user's first post-hook.
        adopted: dict[Tensor, State] = {}

        def take_out(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            states, rest = adopt(saved, self.param_groups)
            if states:
                _checks.check_not_flattened(self.param_groups, self._history.shapes)
            adopted.update(states)
            return rest

        def put_in(_: Optimizer) -> None:
            for param, state in adopted.items():
                self.state[param].update(state)
            if adopted:
                self._history.unsettled_seeds.clear()

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_in, prepend=True),
        ):
            super().load_state_dict(state_dict)


def _normalise(group: dict[str, Any], needs_lr: bool = True) -> None:
    """Check a new group's options, and write them as they are stored."""
    stand_in = {} if needs_lr else {"lr": 0.0}
    read_options(group | stand_in)
    _foreign.translate(group, "a parameter group")
    group["momentum_dtype"] = read_options(group | stand_in).momentum_dtype
    drop_unstored_defaults(group)
