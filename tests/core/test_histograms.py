from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import datasets

from basalt_npu.core import kernels


def plain_thresholds(column, max_bins, split_ties):
    ordered, found = np.sort(column), set()
    for b in range(1, max_bins):
        i = min(max(len(column) * b // max_bins - 1, 0), len(column) - 2)
        a, z = ordered[i : i + 2]
        if a == z and split_ties and a < ordered[-1]:
            z = ordered[ordered > a][0]
        elif a == z and split_ties and a > ordered[0]:
            a = ordered[ordered < z][-1]
        if a != z:
            found.add(a / 2 + z / 2 if a <= a / 2 + z / 2 < z else a)
    return sorted(found)


def check_binning(X, max_bins, split_ties):
    binning = kernels.bin_features(X, max_bins, split_ties=split_ties)
    assert binning.bins.dtype == np.uint8
    for column, bins, thresholds in zip(X.T, binning.bins.T, binning.thresholds, strict=True):
        assert thresholds.tolist() == plain_thresholds(column, max_bins, split_ties)
        assert_array_equal(bins, (thresholds < column[:, None]).sum(axis=1))


@pytest.mark.parametrize("split_ties", [False, True])
@pytest.mark.parametrize("max_bins", [2, 17, 64, 255])
def test_binning_real_and_awkward_columns(max_bins, split_ties):
    check_binning(datasets.load_breast_cancer().data[:, ::3], max_bins, split_ties)
    check_binning(datasets.load_digits().data[:, ::5], max_bins, split_ties)
    rng = np.random.default_rng(0)
    normal = rng.normal(size=9000)
    neighbours = 1 + rng.integers(300, size=9000) * 2.0**-52
    columns = [normal, normal * 10.0 ** rng.integers(-320, 307, 9000), neighbours, normal.round(1)]
    check_binning(np.transpose(columns), max_bins, split_ties)


@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=8).flatmap(
        lambda values: st.lists(st.sampled_from([*values, 0.0, -0.0]), min_size=2, max_size=60)
    ),
    st.integers(2, 255),
    st.booleans(),
)
def test_binning_any_column(column, max_bins, split_ties):
    check_binning(np.array(column)[:, None], max_bins, split_ties)


@pytest.mark.parametrize("zeros", [1, 300, 999])
def test_a_discrete_column_is_lost_only_in_javas_mode(zeros):
    X = np.arange(1000)[:, None] >= zeros
    assert kernels.bin_features(X, split_ties=False).thresholds[0].tolist() == []
    assert kernels.bin_features(X).thresholds[0].tolist() == [0.5]


@pytest.mark.parametrize("max_bins", [2, 3, 64, 255])
@pytest.mark.parametrize("rows", [2, 7, 1000])
def test_every_column_that_varies_is_cut(rows, max_bins):
    rng = np.random.default_rng(0)
    X = rng.integers(-1, 2, (rows, 200)) * (rng.random((rows, 200)) < np.logspace(-3, 0, 200))
    cut = kernels.bin_features(X, max_bins).bins.any(axis=0)
    assert cut.tolist() == (np.ptp(X, axis=0) > 0).tolist()


def test_histograms_match_bincount():
    rng = np.random.default_rng(0)
    bins = rng.integers(256, size=(5000, 5))
    gradients, hessians = rng.normal(size=(2, 5000))
    samples = rng.integers(5000, size=40_000)
    found = kernels.histogram_accumulate(gradients, hessians, bins, samples, [4, 1], max_bins=256)
    for field, weights in zip(found, (gradients[samples], hessians[samples], None), strict=True):
        expected = np.zeros((5, 256))
        for feature in (1, 4):
            expected[feature] = np.bincount(bins[samples, feature], weights, 256)
        assert_allclose(field, expected, rtol=0, atol=1e-11)
    assert found.counts.dtype == np.int64


BINS, ONES = np.uint8([[0, 1], [1, 1], [2, 0]]), np.ones(3)


def test_no_samples_give_zeros():
    assert not np.any(kernels.histogram_accumulate(ONES, ONES, BINS, [], max_bins=3))


def test_a_session_keeps_its_own_copies_until_closed():
    bins, gradients = BINS.copy(), np.array([1.0, 2, 4])
    with kernels.HistogramSessionHandle(bins, gradients, ONES, 3) as session:
        bins[:], gradients[:] = 9, 9
        assert session.handle != 0
        assert session.accumulate().gradients.tolist() == [[1, 2, 4], [4, 3, 0]]
        session.update([8, 16, 32], 2 * ONES)
        with pytest.raises(ValueError, match="hessians must be finite"):
            session.update(ONES, np.nan * ONES)
        found = session.accumulate([0, 1], [1])
        assert [field[1, 1] for field in found] == [24, 4, 2]
    session.close()
    assert session.handle == 0
    for use in (session.accumulate, session.__enter__, lambda: session.update(ONES, ONES)):
        with pytest.raises(RuntimeError, match="closed"):
            use()


def test_closing_a_session_in_use_gives_a_whole_result_or_an_error():
    ones = np.ones(200_000)
    session = kernels.HistogramSessionHandle(np.zeros((200_000, 8), np.uint8), ones, ones, 1)
    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(session.accumulate, threads=1) for _ in range(20)]
        calls[0].result()
        session.close()
    for call in calls:
        assert isinstance(call.exception(), RuntimeError) or np.all(np.equal(call.result(), 2e5))


def accumulate(samples=None, features=None, bins=BINS, gradients=ONES, max_bins=3):
    return kernels.histogram_accumulate(gradients, ONES, bins, samples, features, max_bins=max_bins)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: accumulate([3]), IndexError, r"samples must be in \[0, 3\), got 3"),
        (lambda: accumulate([0] * 99_999 + [-(2**63)]), IndexError, "samples"),
        (lambda: accumulate([True, False, True]), TypeError, "samples .* integers, got bool"),
        (lambda: accumulate(features=[2]), IndexError, "active_features"),
        (lambda: accumulate(features=[]), ValueError, "active_features"),
        (lambda: accumulate(features=[1, 1]), ValueError, "got 1 twice"),
        (lambda: accumulate(max_bins=2), IndexError, r"bins must be in \[0, 2\), got 2"),
        (lambda: accumulate(max_bins=0), ValueError, "max_bins"),
        (lambda: accumulate(bins=[[0], [256], [0]]), ValueError, "each entry of bins"),
        (lambda: accumulate(gradients=[1, 2]), ValueError, r"gradients needs shape \(3,\)"),
        (lambda: accumulate(gradients=[1, np.nan, 1]), ValueError, "gradients must be finite"),
        (lambda: kernels.HistogramSessionHandle(BINS, ONES, ONES, 2), IndexError, "bins"),
        (lambda: kernels.HistogramSessionHandle(BINS, [1], [1], 3), ValueError, "gradients"),
        (lambda: kernels.bin_features([[1]]), ValueError, "rows of X must be at least 2"),
        (lambda: kernels.bin_features(BINS, 256), ValueError, "from 2 to 255, got 256"),
        (lambda: kernels.bin_features([[1], [np.nan]]), ValueError, "X must be finite"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
