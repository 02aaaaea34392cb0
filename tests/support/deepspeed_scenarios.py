"""CAME under real DeepSpeed, against the same job in one process."""

import contextlib
import functools
import itertools
import os
import random
import types
import warnings
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

from basalt_npu import CAME, came_for_trainer
from basalt_npu.optim import engines
from support.came_cases import assert_identical
from support.deepspeed_jobs import (
    config,
    deepspeed,
    engine_of,
    fit,
    fit_alone,
    groups_of,
    masters,
    model_of,
    start,
    trained,
)

SCENARIOS = {2: {}, 3: {}}
LONG = set()
STAGES = (1, 2, 3)
SUB_GROUPS = {"sub_group_size": 2000}
BFLOAT16 = {"bf16": {"enabled": True}}
FLOAT16 = {"fp16": {"enabled": True, "initial_scale_power": 4}}
# At stage 3 on two or three ranks, their runs take every form. Some ranks hold nothing of some.
SHAPES = [
    *[(7, 11), (1, 9), (9, 1), (2, 5), (1, 1), (3, 5, 7), (5, 7, 3, 3), (4, 3, 1, 1), (1, 7, 5)],
    *[(), (1,), (13,), (267, 601), (3, 41, 43)],
]

warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")


def scenario(world=2, long=False, **choices):
    def register(function):
        for values in itertools.product(*choices.values()):
            name = "-".join([function.__name__, *map(str, values)])
            arguments = dict(zip(choices, values, strict=True))
            SCENARIOS[world][name] = functools.partial(function, **arguments)
            if long:
                LONG.add(name)
        return function

    return register


def assert_as_alone(engine, model):
    torch.testing.assert_close(masters(engine), trained(model), rtol=0, atol=1e-5)


def check(settings, shapes=None, steps=range(4), alone=None, **options):
    engine, model = fit(start(model_of(shapes), settings, **options), steps), model_of(shapes)
    fit_alone(model, steps, **(alone or {}), **options | {"backend": "auto"})
    assert_as_alone(engine, model)
    return engine


@scenario(stage=(0, *STAGES))
def accumulation_and_clipping(_, stage):
    settings = config(stage, zero=SUB_GROUPS, gradient_accumulation_steps=2, gradient_clipping=0.1)
    engine = check(settings, alone={"parts": 2, "clip": 0.1}, bias_correction=True)
    assert engine.basic_optimizer.nonfinite_count == 0


@scenario(stage=STAGES)
def offload_runs_the_fused_step(_, stage):
    rows = check(config(stage, offload=True, zero=SUB_GROUPS)).basic_optimizer.explain()
    assert {row.engine for row in rows} == {"cpu"}
    assert [row.name for row in rows].count("narrow.weight") == 1


@scenario(option=["round_robin_gradients", "parameter_alignment"])
def other_orders_of_the_flat_buffer(_, option):
    check(config(2, zero={option: True}))


@scenario()
def parameters_that_were_never_whole(_):
    model, settings = model_of(), config(3, zero=SUB_GROUPS)
    with deepspeed().zero.Init(config_dict_or_path=settings):
        empty = model_of()
    assert empty.wide.weight.numel() == 0
    with deepspeed().zero.GatheredParameters(list(empty.parameters()), modifier_rank=0):
        for mine, theirs in zip(empty.parameters(), model.parameters(), strict=True):
            mine.data.copy_(theirs)
    engine = fit(start(empty, settings, factoring="auto"), range(3))
    fit_alone(model, range(3), factoring="auto")
    assert_as_alone(engine, model)


@scenario(stage=STAGES, dtype=["bfloat16", "float16"])
def sixteen_bit_models(_, stage, dtype):
    check(config(stage, **{"bfloat16": BFLOAT16, "float16": FLOAT16}[dtype]), SHAPES)


@scenario()
def the_bfloat16_wrapper_which_steps_all_groups_at_once(_):
    def groups(model):
        params = list(model.parameters())
        lists = [[], *(params[first::3] for first in range(3))]  # DeepSpeed drops the empty one.
        return [{"params": each, "weight_decay": 0.1} for each in lists]

    settings = config(1, **BFLOAT16, data_types={"grad_accum_dtype": "fp32"})
    engine, model = start(model_of(SHAPES), settings, groups), model_of(SHAPES)
    assert type(engine.optimizer).__name__ == "BF16_Optimizer"
    with traffic_of(engine.basic_optimizer) as steps:
        fit(engine, range(3))
    assert list(map(len, steps)) == [3, 3, 3]
    fit_alone(model, range(3))
    assert_as_alone(engine, model)


@scenario(backend=["cpu", "torch"], factoring=["last_two", "matrix"])
def runs_of_every_form(_, backend, factoring):
    # The low threshold makes every update depend on its complete norm.
    options = {"factoring": factoring, "clip_threshold": 0.3, "betas": (0.9, 0.8, 0.7)}
    engine = check(config(3), SHAPES, backend=backend, **options)
    assert backend in {row.engine for row in engine.basic_optimizer.explain()}


scenario(3, backend=["cpu", "torch"], factoring=["auto"])(runs_of_every_form)
scenario(long=True, backend=["emulator", "triton"], factoring=["last_two"])(runs_of_every_form)


@scenario(3, long=True, seed=range(20))
def random_jobs(_, seed):
    choose = random.Random(seed).choice
    shapes = [
        tuple(choose([1, 2, 3, 5, 17]) for _ in range(choose(range(5))))
        for _ in range(choose(range(1, 6)))
    ]
    flags = ("round_robin_gradients", "parameter_alignment")
    zero = {"sub_group_size": choose([10, 10**9])} | {flag: choose([False, True]) for flag in flags}
    options = {"factoring": choose(["last_two", "matrix"]), "backend": choose(["cpu", "torch"])}
    check(config(choose(STAGES), zero=zero), shapes, clip_threshold=0.3, **options)


@scenario(long=True, setting=["autocast", "offloaded parameters"])
def other_settings(_, setting):
    if setting == "autocast":
        check(config(2, torch_autocast={"enabled": True, "dtype": "float16"}), SHAPES)
    else:
        check(config(3, offload=True, zero={"offload_param": {"device": "cpu"}}))


@scenario(3, stage=[1, 2], shapes=["a matrix", "a row", "three elements"])
def a_parameter_that_spans_the_ranks(_, stage, shapes):
    # Of three elements, the last rank holds only padding.
    sizes = {"a matrix": [(3,), (41, 23), (2, 2)], "a row": [(1, 100)], "three elements": [(3, 1)]}
    check(config(stage), sizes[shapes], clip_threshold=0.3)


@scenario(stage=[2, 3], dtype=["bfloat16", "int8"])
def narrow_momentum(_, stage, dtype, backend="cpu"):
    engine = start(model_of(SHAPES), config(stage), momentum_dtype=dtype, backend=backend)
    model, steps = model_of(SHAPES), range(10 if backend == "cpu" else 3)
    first = trained(model)
    fit(engine, steps)
    fit_alone(model, steps)
    got, want = masters(engine), trained(model)
    for name in first:
        if first[name].numel() > 50:
            error = (got[name] - want[name]).norm() / (want[name] - first[name]).norm()
            assert error < {"bfloat16": 0.01, "int8": 0.03}[dtype], (name, error)
    ((partition, state),) = engine.basic_optimizer.state.items()
    assert state["exp_avg"].dtype == getattr(torch, dtype)
    size = sum(value.nbytes for value in state.values() if isinstance(value, torch.Tensor))
    assert size < {"bfloat16": 0.65, "int8": 0.4}[dtype] * partition.nbytes


scenario(3, stage=[3], dtype=["int8"], backend=["torch"])(narrow_momentum)
scenario(long=True, stage=[3], dtype=["int8"], backend=["emulator", "triton"])(narrow_momentum)


@scenario(stage=[2, 3])
def deepspeed_finds_the_momentum(_, stage):
    engine, model = fit(start(model_of(), config(stage)), range(2)), model_of()
    state = fit_alone(model, range(2)).state[model.narrow.weight]
    momentum = deepspeed().utils.safe_get_full_optimizer_state(
        engine.module.narrow.weight, "exp_avg"
    )
    torch.testing.assert_close(momentum, state["exp_avg"], rtol=0, atol=1e-4)


@contextlib.contextmanager
def traffic_of(optimizer):
    """For each call of ``step``, the sizes of the tensors that it has added up."""
    steps, spy = [], mock.Mock(wraps=dist.all_reduce)

    def note(*_):
        steps.append([call.args[0].numel() for call in spy.call_args_list])

    with (
        mock.patch.object(dist, "all_reduce", spy),
        optimizer.register_step_pre_hook(lambda *_: spy.reset_mock()),
        optimizer.register_step_post_hook(note),
    ):
        yield steps


@scenario(stage=[2, 3])
def only_sums_travel_and_plans_are_kept(_, stage):
    engine = start(model_of(), config(stage, zero=SUB_GROUPS))
    optimizer = engine.basic_optimizer
    cpu = type(engines.load("cpu"))
    with traffic_of(optimizer) as steps:
        fit(engine, range(1))
        with mock.patch.object(cpu, "bind", side_effect=AssertionError("planned again")):
            for step in (1, 2):
                optimizer.param_groups[0]["lr"] /= 2
                fit(engine, [step])
    assert len(steps) >= 6
    assert max(map(len, steps)) == 3
    assert (
        max(size for sizes in steps for size in sizes) < 400
    )  # The widest matrix has 301 columns.


@scenario()
def nothing_travels_where_no_parameter_is_cut(_):
    engine = start(model_of([(4, 6), (3, 8)]), config(2))
    with traffic_of(engine.basic_optimizer) as steps:
        fit(engine, range(2))
    assert steps == [[], []]


@scenario(stage=STAGES, options=["defaults", "int8 and offload"])
def resumes_bit_for_bit(folder, stage, options):
    is_plain, path = options == "defaults", folder / f"resume-{stage}-{options}"
    settings = config(
        stage, offload=not is_plain, zero=SUB_GROUPS, **({} if is_plain else BFLOAT16)
    )
    saved = {} if is_plain else {"momentum_dtype": "int8", "bias_correction": True}
    straight = fit(start(model_of(), settings, **saved), range(2))
    straight.save_checkpoint(path)
    want = masters(fit(straight, range(2, 4)))
    resumed = start(model_of(), settings, lr=0.5)
    for engine in (resumed, straight):  # The second has plans, which must not outlive the load.
        engine.load_checkpoint(path)
        assert_identical(masters(fit(engine, range(2, 4))), want)


@scenario(stage=[2, 3])
def a_checkpoint_from_before_the_first_step_loads(folder, stage):
    engine, model = start(model_of(), config(stage)), model_of()
    engine.save_checkpoint(folder / f"early-{stage}")
    engine.load_checkpoint(folder / f"early-{stage}")
    fit_alone(model, range(2))
    assert_as_alone(fit(engine, range(2)), model)


@scenario()
def the_momentum_changes_its_format_between_steps(_):
    engine, model = start(model_of(SHAPES), config(3)), model_of(SHAPES)
    first = trained(model)
    for step, dtype in enumerate([torch.float32, torch.int8, torch.bfloat16, torch.float32]):
        engine.basic_optimizer.param_groups[0]["momentum_dtype"] = dtype
        (state,) = fit(engine, [step]).basic_optimizer.state.values()
        assert state["exp_avg"].dtype == dtype
    fit_alone(model, range(4))
    got, want = masters(engine)["weight12"], trained(model)["weight12"]
    assert (got - want).norm() < 0.02 * (want - first["weight12"]).norm()


@scenario()
def the_state_leaves_the_device_and_comes_back(_):
    engine, model = fit(start(model_of(), config(2)), range(2)), model_of()
    for state in engine.basic_optimizer.state.values():  # As offload_states does with a device.
        for key, value in state.items():
            if isinstance(value, torch.Tensor):
                state[key] = value.clone()
                value.fill_(-1)
    fit_alone(model, range(4))
    assert_as_alone(fit(engine, range(2, 4)), model)


@scenario(nonfinite=["skip", "raise"])
def a_nan_on_one_rank_holds_back_the_whole_parameter(folder, nonfinite):
    shapes = [(4, 4), (9, 7), (4, 4)]
    settings = config(2, bf16={"enabled": True, "check_grad_overflow": False})
    options = {"nonfinite": nonfinite, "bias_correction": True}
    engine, model = fit(start(model_of(shapes), settings, **options), [0]), model_of(shapes)
    alone = fit_alone(model, [0], bias_correction=True)
    engine.module.poisoned = model.poisoned = 1 if nonfinite == "skip" else 2
    if nonfinite == "raise":  # Only the last rank holds that parameter.
        with pytest.raises(FloatingPointError):
            fit(engine, [1])
        return
    with pytest.warns(UserWarning, match="weight1"):
        fit(engine, [1])
    with pytest.warns(UserWarning, match="weight1"):
        fit_alone(model, [1], optimizer=alone)
    assert engine.basic_optimizer.nonfinite_count == 1
    # Its count stays behind those of its neighbours, also in a checkpoint.
    engine.save_checkpoint(folder / "skipped")
    engine, model.poisoned = start(model_of(shapes), settings, **options), None
    engine.load_checkpoint(folder / "skipped")
    fit_alone(model, [2], optimizer=alone)
    assert_as_alone(fit(engine, [2]), model)


def assert_refused(engine, message, error=ValueError):
    before = masters(engine)
    with pytest.raises(error, match=message):
        fit(engine, [0])
    assert_identical(masters(engine), before)


@scenario(stage=[2, 3])
def ranks_with_different_rates_are_refused(_, stage):
    engine = start(model_of(), config(stage), lr=1e-3 * (1 + dist.get_rank()))
    assert_refused(engine, "the ranks disagree", RuntimeError)


@scenario(attribute=["swap_optimizer", "partial_offload"])
def nvme_and_partial_offload_are_refused(_, attribute):
    """Neither starts without a device, so the flags of a job that is offloaded are set."""
    engine = start(model_of(), config(3, offload=True))
    step = engine.basic_optimizer.step

    def flagged_step():
        value = {"swap_optimizer": True, "partial_offload": 0.5}[attribute]
        with mock.patch.object(engine.optimizer, attribute, value):
            step()

    engine.basic_optimizer.step = flagged_step
    assert_refused(engine, "offload_optimizer")


@scenario(damage=["a moved parameter", "a parameter that CAME never saw", "a wrong offset"])
def an_unknown_layout_is_refused(_, damage):
    model = model_of()
    optimizer = CAME(groups_of(model), 1e-3)
    if damage == "a parameter that CAME never saw":
        model.extra = nn.Parameter(torch.zeros(8, 8))
        optimizer.param_groups[1]["params"] = [*optimizer.param_groups[1]["params"], model.extra]
    settings = config(3 if damage == "a wrong offset" else 2)
    engine = engine_of(model, optimizer, settings)
    if damage == "a moved parameter":
        model.norm.bias.data = model.norm.bias.data.clone()
    if damage == "a wrong offset":
        engine.optimizer.grad_position[engine.optimizer.get_param_id(model.norm.bias)][1] -= 1
    assert_refused(engine, "does not know this layout")


@scenario(change=["sub-groups", "order", "rank"])
def a_state_of_other_runs_is_refused(folder, change):
    path, shapes = folder / f"other-{change}", [(6, 6), (4, 9), (9, 4), (2, 18)]
    before, after = {
        "sub-groups": (config(3, zero={"sub_group_size": 30}), config(3)),
        "order": (config(2), config(2, zero={"round_robin_gradients": True})),
        "rank": (config(3), config(3)),
    }[change]
    fit(start(model_of(shapes), before), range(1)).save_checkpoint(path, "tag")
    if change == "rank" and dist.get_rank() == 0:
        first, second = sorted(path.glob("tag/*optim_states.pt"))
        spare = first.rename(path / "spare")
        second.rename(first)
        spare.rename(second)
    dist.barrier()
    engine = start(model_of(shapes), after)
    with pytest.raises(ValueError, match="load_module_only"):
        engine.load_checkpoint(path)


@scenario()
def a_state_that_was_put_in_place_as_a_universal_checkpoint_does_is_refused(_):
    engine = start(model_of(), config(2))
    (partition,) = engine.basic_optimizer.param_groups[0]["params"]
    moments = {key: torch.ones_like(partition) for key in ("exp_avg", "exp_avg_sq")}
    engine.basic_optimizer.state[partition] = {"step": 5, **moments}
    assert_refused(engine, "universal checkpoint")


@scenario()
def a_state_from_before_deepspeed_is_not_dropped(_):
    model = model_of()
    optimizer = fit_alone(model, range(1))
    engine = engine_of(model, optimizer, config(2))
    assert_refused(engine, "must have no state")


@scenario(3)
def a_rank_that_holds_nothing_of_a_parameter_raises_too(_):
    settings = config(2, bf16={"enabled": True, "check_grad_overflow": False})
    engine = start(model_of([(5, 7), (5, 7)]), settings, nonfinite="raise")
    engine.module.poisoned = 0
    with pytest.raises(FloatingPointError, match="weight0"):
        fit(engine, [0])


@scenario()
def parameters_that_deepspeed_does_not_step_are_refused(_):
    with deepspeed().zero.Init(config_dict_or_path=config(3)):
        model = nn.Linear(4, 4)
    optimizer = CAME(model.parameters(), 1e-3)
    model.weight.grad = torch.zeros_like(model.weight)
    with pytest.raises(ValueError, match=r"deepspeed\.initialize"):
        optimizer.step()


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 17, "hidden_size": 24, "intermediate_size": 37, "num_hidden_layers": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_attention_heads=2))


@contextlib.contextmanager
def deepspeed_in_accelerate():
    """accelerate turns DeepSpeed on only for accelerators. Everything after that is its own."""
    deepspeed()
    choice = ("gloo", accelerate.DistributedType.MULTI_CPU)
    try:
        with (
            mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1"),
            mock.patch.object(accelerate.PartialState, "_prepare_backend", return_value=choice),
        ):
            yield
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        transformers.integrations.deepspeed.unset_hf_deepspeed_config()


@scenario(stage=[2, 3])
def the_trainer_with_offload(folder, stage):
    """Every step takes all the examples, so their order does not matter."""
    tokens = (torch.arange(8)[:, None] * 3 + torch.arange(9) ** 2) % 17
    model, path = llama(), folder / f"trainer-{stage}"
    if dist.get_rank() == 0:
        model.save_pretrained(path / "model")
    dist.barrier()
    settings = config(stage, offload=True, train_micro_batch_size_per_gpu="auto")
    del settings["zero_force_ds_cpu_optimizer"], settings["zero_allow_untested_optimizer"]
    results = []
    for checkpoint in (None, str(path / "checkpoint-2")):
        with deepspeed_in_accelerate():
            args = transformers.TrainingArguments(
                str(path),
                deepspeed=settings,
                learning_rate=1e-3,
                lr_scheduler_type="constant",
                max_grad_norm=0.0,
                max_steps=3,
                save_steps=2,
                per_device_train_batch_size=4,
                dataloader_pin_memory=False,
                disable_tqdm=True,
            )
            trainer = transformers.Trainer(
                transformers.LlamaForCausalLM.from_pretrained(path / "model"),
                args,
                train_dataset=[{"input_ids": row, "labels": row} for row in tokens],
                optimizer_cls_and_kwargs=came_for_trainer(args),
            )
            trainer.train(resume_from_checkpoint=checkpoint)
            results.append(masters(trainer.model_wrapped))
    assert_identical(*results)
    optimizer = CAME(model.parameters(), 1e-3, bias_correction=True)
    for _ in range(3):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    torch.testing.assert_close(results[0], trained(model), rtol=0, atol=1e-5)


@scenario()
def the_trainer_would_prefer_the_optimizer_of_the_configuration(folder):
    with deepspeed_in_accelerate():
        settings = config(2, optimizer={"type": "AdamW"})
        args = transformers.TrainingArguments(str(folder), deepspeed=settings)
        with pytest.raises(ValueError, match="no 'optimizer' section"):
            came_for_trainer(args)


# These come last, since DeepSpeed keeps their process groups in globals.


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(4, 4)
        self.experts = deepspeed().moe.layer.MoE(
            4, nn.Linear(4, 4), num_experts=2, ep_size=2, min_capacity=0
        )

    def forward(self, _):
        return self.experts(self.dense(torch.ones(1, 4, 4)))[0].sum()


def assert_step_refused(engine, loss, message):
    before = trained(engine.module)
    engine.backward(loss)
    with pytest.raises(ValueError, match=message):
        engine.step()
    assert_identical(trained(engine.module), before)


@scenario()
def expert_parallelism_is_refused(_):
    def groups(model):
        group = {"params": list(model.parameters()), "name": "all"}
        return deepspeed().moe.utils.split_params_into_different_moe_groups_for_optimizer(group)

    engine = start(Experts(), config(2), groups)
    assert_step_refused(engine, engine(0), "expert parallelism")


@scenario()
def tensor_parallelism_that_only_an_mpu_tells_of_is_refused(_):
    alone, _ = dist.new_subgroups(1)
    mpu = types.SimpleNamespace(
        get_data_parallel_group=lambda: alone,
        get_data_parallel_rank=lambda: 0,
        get_data_parallel_world_size=lambda: 1,
        get_model_parallel_group=lambda: dist.group.WORLD,
        get_model_parallel_rank=dist.get_rank,
        get_model_parallel_world_size=lambda: 2,
    )
    model = model_of()
    with mock.patch.object(deepspeed().utils.groups, "mpu", None):
        engine = engine_of(model, CAME(model.parameters(), 1e-3), config(2), mpu=mpu)
        assert_step_refused(engine, engine(0), "tensor parallelism")


@scenario()
def tensor_parallelism_is_refused(_):
    model = deepspeed().tp_model_init(llama(), tp_size=2, dtype=torch.float32)
    engine = start(model, config(2, tensor_parallel={"autotp_size": 2}))
    tokens = torch.arange(8)[None]
    assert_step_refused(engine, engine(tokens, labels=tokens).loss, "tensor parallelism")
