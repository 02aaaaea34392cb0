import numpy as np
import pytest
import torch

import basalt_sim
from basalt_npu import _cpu, apply_came_part4, apply_came_part4_
from support.host import arrays, copies, tensors
from support.invalid_inputs import INVALID_INPUTS
from support.operator_cases import assert_same_bits, make_inputs

WRITTEN = ("param_in", "r_in", "c_in")


def assert_refused(function, inputs, error, message):
    def snapshot():
        values = [inputs[name] for name in WRITTEN]
        return [v.copy() for v in (arrays(values) if torch.is_tensor(values[0]) else values)]

    before = snapshot()
    with pytest.raises(error, match=message):
        function(**inputs)
    assert_same_bits(snapshot(), before)


def op_arguments(inputs):
    return {k: v if torch.is_tensor(v) else torch.tensor(v) for k, v in tensors(inputs).items()}


@pytest.mark.parametrize("case", INVALID_INPUTS, ids=lambda case: case.id)
def test_every_entry_point_refuses_what_breaks_the_specification(case):
    message = f": {case.argument} "
    for function in (basalt_sim.apply_came_part4, apply_came_part4, apply_came_part4_):
        assert_refused(function, case.inputs(), case.error, message)
    for function in (apply_came_part4_, torch.ops.basalt_npu.apply_came_part4_):
        assert_refused(function, op_arguments(case.inputs()), case.error, message)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("global_shape", (0, 4), ValueError),
        ("global_shape", (3, 4, 5), ValueError),
        ("global_shape", (3.0, 4), TypeError),
        ("global_shape", 12, TypeError),
        ("lr", None, TypeError),
        ("lr", "0.1", TypeError),
        ("beta3", True, TypeError),
        ("m", [[0.0] * 4] * 3, TypeError),
    ],
)
def test_bad_values_are_named(name, value, error):
    inputs = make_inputs((3, 4), sum_r=True) | {name: value}
    assert_refused(apply_came_part4_, inputs, error, f": {name} ")
    assert_refused(apply_came_part4_, tensors(inputs), error, f": {name} ")


@pytest.mark.parametrize("backend", ["cpu", "simulator", "emulator", "torch"])
def test_each_back_end_checks_the_values_of_global_shape(backend):
    for value in (np.array([3, -4]), (3, 2**63)):
        inputs = make_inputs((3, 4), sum_r=True) | {"global_shape": value, "backend": backend}
        for given in (inputs, tensors(inputs)):
            assert_refused(apply_came_part4_, given, ValueError, ": global_shape ")


def test_arrays_and_tensors_do_not_mix():
    inputs = make_inputs((3, 4))
    assert_refused(apply_came_part4_, tensors(inputs) | {"m": inputs["m"]}, TypeError, "m must be")
    assert_refused(apply_came_part4_, inputs | {"m": torch.ones(3, 4)}, TypeError, "m must be")


@pytest.mark.parametrize("name", ["m", "sum_u_c", "lr"])
def test_devices_do_not_mix(name):
    x = op_arguments(make_inputs((3, 4)))
    x[name] = x[name].to("meta")
    for function in (apply_came_part4_, torch.ops.basalt_npu.apply_came_part4_):
        assert_refused(
            function, x, ValueError, f"{name} must be on param_in's device cpu, got meta"
        )


@pytest.mark.parametrize("name", WRITTEN)
def test_a_read_only_array_is_refused_only_in_place(name):
    inputs = make_inputs((3, 4))
    inputs[name].flags.writeable = False
    assert_refused(apply_came_part4_, inputs, ValueError, f"{name} must be writable")
    assert_same_bits(apply_came_part4(**inputs), basalt_sim.apply_came_part4(**inputs))


@pytest.mark.parametrize("convert", [copies, tensors])
@pytest.mark.parametrize(
    ("alias", "message"),
    [
        (lambda x: {"m": x["param_in"]}, "param_in .* overlap m"),
        (lambda x: {"m": x["param_in"].T}, "param_in .* overlap m"),
        (lambda x: {"c_in": x["r_in"]}, "r_in .* overlap c_in"),
        (lambda x: {"c_in": x["m"][:, 1]}, "c_in .* overlap m"),
        (lambda x: {"sum_u_r": x["param_in"][3]}, "param_in .* overlap sum_u_r"),
        (lambda x: {"lr": x["r_in"][2:3]}, "r_in .* overlap lr"),
    ],
)
def test_overlapping_operands_are_refused_in_place(convert, alias, message):
    x = convert(make_inputs((4, 4)))
    assert_refused(apply_came_part4_, x | alias(x), ValueError, message)


def test_an_expanded_tensor_cannot_be_written():
    x = tensors(make_inputs((4, 4))) | {"r_in": torch.ones(1).expand(4)}
    assert_refused(apply_came_part4_, x, ValueError, "r_in .* must not share memory")


def test_a_back_end_is_never_replaced():
    x = tensors(make_inputs((3, 4)))
    assert_refused(apply_came_part4_, x | {"backend": "gpu"}, ValueError, "backend .* got 'gpu'")
    assert_refused(
        apply_came_part4_, x | {"backend": "npu"}, RuntimeError, "cannot run: .*torch.npu"
    )
    meta = {k: v.to("meta") if torch.is_tensor(v) else v for k, v in x.items()}
    with pytest.raises(ValueError, match="needs tensors on the cpu, got meta"):
        apply_came_part4(**meta, backend="cpu")


@pytest.mark.parametrize("backend", ["cpu", "simulator", "torch"])
def test_a_row_shard_without_sum_r_warns_and_is_computed_as_specified(backend):
    inputs = make_inputs((3, 4)) | {"global_shape": (6, 4)}
    with pytest.warns(UserWarning, match="sum_r is absent"):
        got = apply_came_part4(**inputs, backend=backend)[0]
    want = basalt_sim.apply_came_part4(**inputs, sum_r=inputs["r_in"].sum())[0]
    np.testing.assert_allclose(got, want, atol=1e-6)


@pytest.mark.parametrize("position", [1, 2, 3, 7, 8, 12, 13, 14])
def test_the_extension_checks_sizes_itself(position):
    x = make_inputs((8, 16))
    arguments = [*x.values(), None, None, *(x[name].copy() for name in WRITTEN), 1]
    arguments[position] = arguments[position][:4]
    with pytest.raises(ValueError, match=r"must have \d+ elements"):
        _cpu.apply_came_part4(*arguments)
