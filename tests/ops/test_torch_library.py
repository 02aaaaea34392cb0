import pytest
import torch

from basalt_npu import apply_came_part4, apply_came_part4_
from basalt_sim import apply_came_part4 as simulate
from support.host import arrays, tensors
from support.operator_cases import DTYPE_COMBINATIONS, assert_same_bits, make_inputs

OPS = (torch.ops.basalt_npu.apply_came_part4, torch.ops.basalt_npu.apply_came_part4_)
WRITTEN = ("param_in", "r_in", "c_in")


@pytest.mark.parametrize("op", OPS, ids=str)
@pytest.mark.parametrize(
    ("dtypes", "optional"), [(DTYPE_COMBINATIONS[0], False), (DTYPE_COMBINATIONS[6], True)], ids=str
)
def test_passes_opcheck(op, dtypes, optional):
    x = tensors(make_inputs((5, 9), dtypes, sum_r=optional, global_shape=optional))
    x["param_in"] = x["param_in"].T.contiguous().T
    arguments = [v if torch.is_tensor(v) else torch.tensor(v) for v in x.values()]
    assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("function", [apply_came_part4, apply_came_part4_])
def test_compiles_as_one_graph(function):
    compiled = torch.compile(lambda x: function(**x), fullgraph=True)
    # The second case makes the sizes and the scalars symbolic.
    for seed, shape in enumerate([(5, 9), (7, 4)]):
        inputs = make_inputs(shape, seed=seed, sum_r=True, global_shape=True)
        x, want = tensors(inputs), simulate(**inputs)
        assert_same_bits(arrays(compiled(x)), want)
        if function is apply_came_part4_:
            assert_same_bits(arrays(x[name] for name in WRITTEN), want)


def test_the_torch_back_end_compiles_as_one_graph():
    x = tensors(make_inputs((5, 9), sum_r=True, global_shape=True)) | {"backend": "torch"}
    compiled = torch.compile(lambda x: apply_came_part4(**x), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), apply_came_part4(**x))


@pytest.mark.parametrize("function", [apply_came_part4, apply_came_part4_])
@pytest.mark.parametrize("strict", [False, True])
def test_exports_with_dynamic_shapes(function, strict):
    class Update(torch.nn.Module):
        def forward(self, param, m, r, c, sum_u_r, sum_u_c):
            return function(param, m, r, c, 0.1, 0.03, 0.9, sum_u_r, sum_u_c, 40.0, None, m.shape)

    def arguments(inputs):
        return tuple(v for v in tensors(inputs).values() if torch.is_tensor(v))

    rows, cols = torch.export.dims("rows", "cols")
    shapes = 2 * [(rows, cols)] + 2 * [(rows,), (cols,)]
    example = arguments(make_inputs((5, 9)))
    program = torch.export.export(Update(), example, dynamic_shapes=shapes, strict=strict)
    assert f"basalt_npu.{function.__name__}.default" in str(program.graph)
    inputs = make_inputs((11, 3)) | {"sum_u_rc": 40.0}
    assert_same_bits(arrays(program.module()(*arguments(inputs))), simulate(**inputs))


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("function", [apply_came_part4, apply_came_part4_])
def test_meta_tensors_give_shapes_and_dtypes(backend, function):
    x = tensors(make_inputs((5, 9), DTYPE_COMBINATIONS[2]))  # The factors are wider.
    meta = {k: v.to("meta") if torch.is_tensor(v) else v for k, v in x.items()}
    got = [(t.is_meta, t.shape, t.dtype) for t in function(**meta, backend=backend)]
    assert got == [(True, x[name].shape, x[name].dtype) for name in WRITTEN]


def test_autograd_notices_a_write_in_place():
    x = tensors(make_inputs((5, 9)))
    loss = x["param_in"].requires_grad_().square().sum()
    assert not apply_came_part4(**x)[0].requires_grad
    apply_came_part4_(**x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
