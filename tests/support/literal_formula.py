"""The specification's formula, as it is written there, in float64."""

import numpy as np
from ml_dtypes import finfo

EPS = 2.0**-24


def _wide(value):
    """What the operator receives, exactly: scalars reach it as float32."""
    return np.asarray(value if isinstance(value, np.ndarray) else np.float32(value), np.float64)


@np.errstate(all="ignore")
def literal(inputs, r_out=None, c_out=None):
    """The factors, and the two terms of param_out, from the rounded factors if they are given."""
    x = {k: _wide(v) for k, v in inputs.items() if k != "global_shape"}
    n, m = inputs.get("global_shape", x["param_in"].shape)
    beta3 = x["beta3"]
    r = beta3 * x["r_in"] + (1 - beta3) / m * x["sum_u_r"]
    c = beta3 * x["c_in"] + (1 - beta3) / n * x["sum_u_c"]
    denom = beta3 * x.get("sum_r", x["r_in"].sum()) / n + (1 - beta3) * x["sum_u_rc"] / (m * n)
    outer = np.outer(r if r_out is None else _wide(r_out), c if c_out is None else _wide(c_out))
    kept = (1 - x["lr"] * x["weight_decay"]) * x["param_in"]
    return r, c, kept, x["lr"] * x["m"] / np.sqrt(outer / denom)


def assert_within_bound(outputs, inputs):
    """The bound that the manual states: float32 roundings, and half a step of a 16-bit output."""
    param_out, r_out, c_out = outputs
    r, c, kept, step = literal(inputs, r_out, c_out)
    for name, got, want, slack in (
        ("r_out", r_out, r, 4 * EPS * r),
        ("c_out", c_out, c, 4 * EPS * c),
        ("param_out", param_out, kept - step, 16 * EPS * (abs(kept) + abs(step))),
    ):
        if got.itemsize == 2:
            info = finfo(got.dtype)
            size = np.maximum(abs(want) + slack, float(info.smallest_normal))
            slack = slack + float(info.eps) / 2 * 2 ** np.floor(np.log2(size))
        worst = (abs(_wide(got) - want) / slack).max()
        assert worst <= 1, f"{name} is off by {worst:.3g} times the bound"
