"""The operator's cases in ``verify``. Each aims at one way to be wrong."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

import basalt_sim
from basalt_sim.contract import DTYPES, OUTPUTS, Array, Operands

HEADINGS = ("case", "shape", "param/m/factors")
_SHORT = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


class Case(NamedTuple):
    """Random inputs of a shape and of dtypes, which ``edit`` then makes special."""

    name: str
    shape: tuple[int, int]
    dtypes: str = "f32/f32/f32"  # Of param_in, of m, and of r_in with c_in.
    edit: Callable[[Operands], Operands] | None = None

    @property
    def shape_text(self) -> str:
        return "×".join(map(str, self.shape))

    def operands(self) -> Operands:
        """Build the inputs, all arrays and the same on every call, as a device takes them."""
        rng = np.random.default_rng(list(self.name.encode()))
        rows, cols = self.shape
        x = Operands(
            rng.standard_normal(self.shape), rng.standard_normal(self.shape),
            rng.uniform(0.05, 2, rows), rng.uniform(0.05, 2, cols), 0.1, 0.03, 0.9,
            rng.uniform(0.05, 2, rows) * cols, rng.uniform(0.05, 2, cols) * rows, rows * cols,
        )  # fmt: skip
        param, m, factor = (DTYPES[_SHORT[name]] for name in self.dtypes.split("/"))
        dtypes = [param, m, factor, factor, *[np.dtype(np.float32)] * 7, np.dtype(np.int64)]
        with np.errstate(all="ignore"):
            return Operands._make(
                None if value is None else np.ascontiguousarray(value, dtype)
                for value, dtype in zip(self.edit(x) if self.edit else x, dtypes, strict=True)
            )


def expected(x: Operands) -> dict[str, Array]:
    """Return the simulator's outputs by name."""
    return dict(zip(OUTPUTS, basalt_sim.apply_came_part4(*x), strict=True))


@np.errstate(invalid="ignore")
def error_bounds(x: Operands, want: dict[str, Array]) -> dict[str, Array]:
    """Allow 32 float32 roundings and two of each output's own, of the size of its terms."""
    bounds = {}
    for name, before in zip(OUTPUTS, (x.param_in, x.r_in, x.c_in), strict=True):
        info = ml_dtypes.finfo(before.dtype)
        size = abs(before.astype(np.float64)) + abs(want[name].astype(np.float64))
        bounds[name] = (2.0**-19 + float(info.eps)) * size + float(info.smallest_subnormal)
    return bounds


@np.errstate(all="ignore")
def has_subnormal_quotient(x: Operands) -> bool:
    """Whether one of the operator's divisions gives a result between 0 and 2^-126."""
    r_out, c_out = (out.astype(np.float64) for out in basalt_sim.apply_came_part4(*x)[1:])
    rows, cols = np.array(x.param_in.shape if x.global_shape is None else x.global_shape, float)
    beta3, lr, sum_u_rc = (value.astype(np.float64) for value in (x.beta3, x.lr, x.sum_u_rc))
    sum_r = x.r_in.astype(np.float64).sum() if x.sum_r is None else x.sum_r
    terms = [beta3 * sum_r / rows, (1 - beta3) * sum_u_rc / (cols * rows)]
    q = r_out / sum(terms)
    roots = [lr / np.sqrt(abs(q)), 1 / np.sqrt(abs(c_out))]
    sizes = abs(np.concatenate([(1 - beta3) / cols, (1 - beta3) / rows, *terms, q, *roots]))
    return bool(((sizes > 0) & (sizes < 2.0**-126)).any())


def _cycle(values: list[float], like: Array) -> Array:
    return np.resize(np.array(values), like.shape)


def _with_sum_r(x: Operands) -> Operands:
    return x._replace(sum_r=150.0)


def _with_global_shape(x: Operands) -> Operands:
    return x._replace(global_shape=(len(x.r_in), 3001))


def _shard(x: Operands) -> Operands:
    """Neither size is a float32, and one needs more than 32 bits."""
    return x._replace(sum_r=5e9, global_shape=(2**32 + 257, 2**24 + 3))


def _zero_gradient(x: Operands) -> Operands:
    """CAME's factors are then so small that their product is subnormal."""
    tiny = {name: getattr(x, name) * 1e-20 for name in ("r_in", "c_in", "sum_u_r", "sum_u_c")}
    return x._replace(**tiny, sum_u_rc=x.sum_u_rc * 1e-20, m=x.m * 1e-12)


def _subnormal_quotients(x: Operands) -> Operands:
    """The factors and both terms of denom are subnormal, and so is the result wherever m is 0."""
    names = ("param_in", "r_in", "c_in", "sum_u_r", "sum_u_c", "sum_u_rc")
    tiny = {name: getattr(x, name) * 4e-39 for name in names}
    return x._replace(**tiny, m=x.m * _cycle([0, 1e-20], x.m))


def _subnormals(x: Operands) -> Operands:
    """The same with a normal denom, so that no quotient is subnormal and every bit is promised."""
    return _subnormal_quotients(x)._replace(sum_r=len(x.r_in) * 1e-35, sum_u_rc=x.sum_u_rc * 1e-35)


def _huge_factors(x: Operands) -> Operands:
    """Around 2^126, above which the device's exact root gives 0."""
    sizes = [1.0, 2.0**123, 2.0**123 * 1.1, 2.0**126, 2.0**126 * 1.001, 3.4e38, 1e-30]
    return x._replace(
        r_in=_cycle(sizes, x.r_in), c_in=_cycle(sizes, x.c_in), beta3=1.0, sum_r=len(x.r_in),
        param_in=x.param_in * 0, m=x.m * 1e6,
    )  # fmt: skip


def _negative_factors(x: Operands) -> Operands:
    """One negative factor gives NaN, but two are inside the root's domain."""
    rows, cols = _cycle([1, -1], x.r_in), _cycle([1, 1, -1], x.c_in)
    return x._replace(
        r_in=x.r_in * rows, sum_u_r=x.sum_u_r * rows, sum_r=150.0,
        c_in=x.c_in * cols, sum_u_c=x.sum_u_c * cols,
    )  # fmt: skip


def _nonfinite(x: Operands) -> Operands:
    """Every pair of these as r and c. A saturating cast would make numbers of the results."""
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 2.0, -2.0]
    r, c = _cycle(special, x.r_in), _cycle(special, x.c_in)
    return x._replace(r_in=r, sum_u_r=r, c_in=c, sum_u_c=c, sum_r=150.0)


def _overflow(x: Operands) -> Operands:
    return x._replace(
        param_in=_cycle([65504, -65504, 1], x.m), m=_cycle([-3e4, 3e4], x.m), lr=1.0,
        weight_decay=0.0, sum_u_c=x.sum_u_c * _cycle([1, 1, 1, 1e7], x.c_in),
    )  # fmt: skip


def _ties(x: Operands) -> Operands:
    """The update is 1 - m, in steps that land halfway between numbers of both 16-bit types."""
    ones = {name: np.ones_like(getattr(x, name)) for name in ("param_in", "r_in", "c_in")}
    steps = np.arange(x.m.size).reshape(x.m.shape) % 256
    return x._replace(**ones, m=steps * -(2.0**-11), weight_decay=0.0, lr=1.0, beta3=1.0)


_RAGGED = (131, 1031)
_SMALL = (67, 131)
_COMBINATIONS = ["f32/f32/f32"] + [
    f"{half}/{m}/{factor}"
    for half in ("f16", "bf16")
    for m in (half, "f32")
    for factor in (half, "f32")
]

CASES = [
    *(Case(dtypes.replace("/", "-"), _RAGGED, dtypes) for dtypes in _COMBINATIONS),
    Case("sum-r", _RAGGED, edit=_with_sum_r),
    Case("global-shape", _RAGGED, edit=_with_global_shape),
    Case("shard", _RAGGED, "bf16/f32/f32", _shard),
    Case("one-element", (1, 1)),
    Case("one-row", (1, 4099), "f16/f16/f16"),
    Case("one-column", (4099, 1), "bf16/bf16/bf16"),
    Case("wide", (16, 65536), "bf16/bf16/bf16"),
    Case("tall", (65536, 16)),
    Case("many-tiles", (1500, 1300), "f16/f32/f32"),
    Case("empty", (0, 7)),
    Case("zero-gradient", _SMALL, edit=_zero_gradient),
    Case("subnormals", _SMALL, edit=_subnormals),
    Case("subnormal-quotients", _SMALL, edit=_subnormal_quotients),
    Case("huge-factors", _SMALL, edit=_huge_factors),
    Case("negative-factors", _SMALL, edit=_negative_factors),
    Case("nonfinite-f32", _SMALL, edit=_nonfinite),
    Case("nonfinite-f16", _SMALL, "f16/f16/f16", _nonfinite),
    Case("nonfinite-bf16", _SMALL, "bf16/bf16/bf16", _nonfinite),
    Case("overflow-f16", _SMALL, "f16/f16/f16", _overflow),
    Case("ties-f16", _SMALL, "f16/f16/f16", _ties),
    Case("ties-bf16", _SMALL, "bf16/bf16/bf16", _ties),
]
