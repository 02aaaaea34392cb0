import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
import torch

from basalt_npu.core import (
    BC,
    BCHW,
    BHW,
    BSF,
    Layout,
    MatMul,
    Matrix,
    Tensor,
    VectorMath,
    _blas,
    _matrix,
    kernels,
)


@pytest.mark.parametrize("tag", [BC, BCHW, BHW, BSF])
def test_layouts_are_sealed_type_parameters(tag):
    assert issubclass(tag, Layout)
    assert Tensor[tag].__args__ == (tag,)
    with pytest.raises(TypeError, match="no instances"):
        tag()
    with pytest.raises(TypeError, match="cannot be one"):

        class Mine(Layout):
            pass


@pytest.mark.parametrize(
    ("layout", "shape"),
    [("bc", (3, 4)), ("bhw", (3, 4, 5)), ("bsf", (3, 4, 5)), ("bchw", (3, 4, 5, 6))],
)
def test_tensors_are_row_major_copies_of_their_data(layout, shape):
    expected = np.arange(math.prod(shape), dtype=float).reshape(shape)
    source = expected.flatten()
    tensor = getattr(Tensor, f"of_{layout}")(*shape, source)
    source[:] = 0
    assert (tensor.shape, tensor.rank, tensor.size) == (shape, len(shape), expected.size)
    assert tuple(map(tensor.dimension, range(tensor.rank))) == shape
    for at in np.ndindex(shape):
        assert tensor.get(*at) == tensor.index(*at) == expected[at]
    np.testing.assert_array_equal(tensor.slice_batch(1, 3), expected[1:3])
    np.testing.assert_array_equal(getattr(Tensor, f"zeros_{layout}")(*shape), np.zeros(shape))


@pytest.mark.parametrize("make", [Tensor.of_bc, Matrix])
def test_len_and_indexing_are_numpys(make):
    dense = make(2, 3, range(6))
    assert (len(dense), dense[-1, 0], dense[:, 1].tolist()) == (2, 3, [1, 4])
    assert (5 in dense, 6 in dense) == (True, False)
    dense[0] = 9
    dense[1][2] = 7
    with pytest.raises(TypeError, match="values must be an array of real numbers"):
        dense[0, 0] = None
    with pytest.raises(IndexError):
        dense[2]
    assert [row.tolist() for row in dense] == [[9, 9, 9], [3, 4, 7]]


def test_tensor_writes():
    tensor = Tensor.zeros_bc(2, 2)
    assert tensor.fill(1.5) is tensor
    tensor.slice_batch(0, 2).fill(9)
    tensor.set(math.inf, 1, 0)
    assert tensor.data.tolist() == [1.5, 1.5, math.inf, 1.5]
    assert repr(tensor).startswith("Tensor[2x2]\n")


@pytest.mark.parametrize("dense", [Tensor.zeros_bsf(2, 3, 4), Matrix.zeros(3, 1).transpose()])
def test_numpy_shares_memory_and_copies_do_not(dense):
    for view in (np.asarray(dense), dense.numpy()):
        assert view.shape == dense.shape
        assert np.shares_memory(view, dense.data)
    for snapshot in (dense.to_array(), dense.copy().data, np.array(dense), np.float32(dense)):
        assert not np.shares_memory(snapshot, dense.data)


def test_matrix_members():
    source = np.array([[1.0, 2, 3], [4, 5, 6]])
    m = Matrix.from_rows(source)
    source[:] = 0
    assert (m.rows, m.columns, m.size, m.index(1, 1), m.get(1, 1)) == (2, 3, 6, 4, 5)
    m.set(0, 1, -2)
    assert m.transpose().data.tolist() == [1, 4, -2, 5, 3, 6]
    assert m.add_in_place(m).scale_in_place(0.25) is m
    target = np.zeros(5)
    m.copy_row(1, target, 1)
    assert target.tolist() == [0, 2, 2.5, 3, 0]
    assert str(m) == "Matrix[2x3]\n[0.5, -1.0, 1.5]\n[2.0, 2.5, 3.0]"
    assert str(Matrix.zeros(9, 1)).splitlines()[1:] == ["[0.0]"] * 8 + ["..."]


M, T = Matrix.zeros(2, 3), Tensor.zeros_bc(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Matrix(0, 1, []), ValueError, "rows must be at least 1, got 0"),
        (lambda: Matrix(2, 3, np.zeros((3, 2))), ValueError, r"got shape \(3, 2\)"),
        (lambda: Matrix(1, 1, None), TypeError, "data must be an array of real numbers"),
        (lambda: Matrix(1, 1, [1j]), TypeError, "complex"),
        (lambda: Matrix.from_rows([[1, 2], [3]]), ValueError, "rows must be a rectangular"),
        (lambda: Matrix.from_rows([[]]), ValueError, "neither empty"),
        (lambda: M.get(0, 3), IndexError, r"shape \(2, 3\).*got 3"),
        (lambda: M.set(-1, 0, 1), IndexError, "got -1"),
        (lambda: M.add_in_place(Matrix.zeros(1, 3)), ValueError, r"other needs shape \(2, 3\)"),
        (lambda: M.mat_mul(M), ValueError, "one row per column"),
        (lambda: M.mat_mul(None), TypeError, "other must be of type Matrix"),
        (lambda: M.copy_row(2, np.zeros(3)), IndexError, "row"),
        (lambda: M.copy_row(0, np.zeros(3), 1), IndexError, "target has 3 entries"),
        (lambda: M.copy_row(0, [0.0] * 3), TypeError, "got list"),
        (lambda: MatMul.create(0), ValueError, "threads must be at least 1"),
        (lambda: MatMul.scalar(M, M), ValueError, "one row per column"),
        (lambda: Tensor(), TypeError, "factory"),
        (lambda: Tensor.zeros_bsf(1, 0, 1), ValueError, "sequence must be at least 1"),
        (lambda: Tensor.of_bc(2, 2, [1, 2, 3]), ValueError, r"data needs shape \(4,\)"),
        (lambda: T.get(1), ValueError, "takes 2 coordinates"),
        (lambda: T.get(0, 0.5), TypeError, "must be an integer"),
        (lambda: T.dimension(2), IndexError, "axis"),
        (lambda: T.slice_batch(1, 1), ValueError, "to_batch"),
        (lambda: T.slice_batch(0, 3), ValueError, "to_batch"),
        (lambda: T.slice_batch(-1, 1), ValueError, "from_batch"),
        (lambda: VectorMath(), TypeError, "static"),
        (lambda: VectorMath.dot([1, 2], [1]), ValueError, "as many entries"),
        (lambda: VectorMath.dot([1, 2], [1, 2], b_offset=1, length=2), IndexError, "b has 2"),
        (lambda: VectorMath.manhattan([1], [1], a_offset=-1, length=1), IndexError, "a has 1"),
        (lambda: VectorMath.axpy(1, [1], np.zeros(2)), ValueError, "as many entries"),
        (lambda: VectorMath.add_into([1], np.zeros(1, int)), TypeError, "float64"),
        (lambda: VectorMath.scale_in_place(np.broadcast_to(1.0, 2), 2), ValueError, "read-only"),
        (lambda: VectorMath.clip_norm(np.ones(2), -1), ValueError, "limit must be at least 0"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_every_product_agrees_with_the_triple_loop():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(19, 33)), rng.normal(size=(33, 17))
    expected = np.zeros((19, 17))
    for i, j, k in np.ndindex(19, 17, 33):
        expected[i, j] += a[i, k] * b[k, j]
    left, right = Matrix.from_rows(a), Matrix.from_rows(b)
    np.testing.assert_array_equal(MatMul.scalar(left, right), expected)
    for product in (left @ right, MatMul.create(2).multiply(left, right), kernels.gemm(a, b)):
        np.testing.assert_allclose(product, expected, rtol=0, atol=1e-13)


def test_closing_ends_an_engine_but_not_the_common_one():
    with MatMul.create() as own, MatMul.common_pool() as common:
        own.close()
    assert common.multiply(M, M.transpose()).shape == (2, 2)
    with pytest.raises(RuntimeError, match="closed"):
        own.multiply(M, M.transpose())


def test_the_thread_budget_holds_during_a_product_and_no_longer(monkeypatch):
    def blas_threads():
        return {library["num_threads"] for library in _blas._libraries().info()}

    class Spy(np.ndarray):
        def __array_ufunc__(self, ufunc, method, a, b, **options):
            during.append(blas_threads())
            return ufunc(np.asarray(a), b, **options)

    if not blas_threads():
        pytest.skip("threadpoolctl cannot control this BLAS")
    during = []
    monkeypatch.setattr(
        _matrix, "product_operands", lambda a, b, names: (a.numpy().view(Spy), b.numpy())
    )
    square = Matrix.zeros(64, 64)
    with threadpoolctl.threadpool_limits(2, "blas"):
        MatMul.create(1).multiply(square, square)
        MatMul.common_pool().multiply(square, square)
        assert during == [{1}, {2}]
    before = blas_threads()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(MatMul.create(1).multiply, [square] * 40, [square] * 40))
    assert blas_threads() == before


def test_vector_reductions():
    a, b = [9, 1, -2, 3], [0.5, 4, -1, 9]
    ranges = {"a_offset": 1, "length": 3}
    assert VectorMath.dot(a, b, **ranges) == -10.5
    assert VectorMath.squared_euclidean(a, b, **ranges) == 52.25
    assert VectorMath.manhattan(a, b, **ranges) == 10.5
    assert VectorMath.dot(a, b, a_offset=4, length=0) == 0
    reductions = (VectorMath.sum, VectorMath.sum_squares, VectorMath.norm, VectorMath.max_abs)
    assert [reduce(Matrix(2, 1, [3, -4])) for reduce in reductions] == [-1, 25, 5, 4]
    assert [reduce([]) for reduce in reductions] == [0, 0, 0, 0]
    assert all(math.isnan(reduce([1, math.nan])) for reduce in reductions)
    assert VectorMath.species_length() in (2, 4)


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_a_norm_survives_squares_beyond_float64(unit):
    values = np.array([3.0, 4.0]) * unit
    assert VectorMath.clip_norm(values, unit) / unit == pytest.approx(5)
    assert values / unit == pytest.approx([0.6, 0.8])


def test_vector_updates_write_through_views():
    whole = np.array([1.0, 9, 2, 9])
    view = whole[::2]
    VectorMath.axpy(2, view, view)
    VectorMath.add_into([0, -2], view)
    assert whole.tolist() == [3, 9, 4, 9]
    assert (VectorMath.clip_norm(view, 5), view.tolist()) == (5, [3, 4])
    assert (VectorMath.clip_norm(view, 2.5), view.tolist()) == (5, [1.5, 2])
    assert VectorMath.clip_norm(np.zeros(2), 0) == 0
    m = Matrix(1, 2, [1, 2])
    VectorMath.scale_in_place(m, -2)
    assert m.data.tolist() == [-2, -4]


def test_the_default_thread_count_is_torchs_in_a_new_thread_too():
    before = torch.get_num_threads()
    torch.set_num_threads(before + 3)
    try:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(MatMul.create).result().threads == before + 3
    finally:
        torch.set_num_threads(before)
