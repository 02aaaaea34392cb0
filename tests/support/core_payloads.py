"""Payloads of the 26 kinds of ``core.models``, packed by hand from the format's description."""

import struct

import numpy as np

from basalt_npu.core import ModelKind, load_model
from support.core_models import A, B, container, nodes


class Long(int):
    """An integer that is stored in eight bytes."""


SEED = Long(-42)


def pack(*fields):
    """A bool is a u8, an int an i32, a str its length and UTF-8, and floats and arrays are f64."""

    def one(field):
        if isinstance(field, bytes):
            return field
        if isinstance(field, str):
            return one(len(field.encode())) + field.encode()
        if isinstance(field, int):
            return struct.pack({bool: "?", Long: ">q"}.get(type(field), ">i"), field)
        return np.asarray(field, ">f8").tobytes()

    return b"".join(map(one, fields))


def load_payload(path, kind, *fields):
    path.write_bytes(container(ModelKind[kind], pack(*fields)))
    return load_model(path)


def step(name, kind, *fields):
    payload = pack(*fields)
    return pack(name, ModelKind[kind].code, len(payload), payload)


def pipeline(*steps, final=None):
    return pack(len(steps), *steps, final is not None, final or b"")


def training(loss=2):
    return pack(loss, 1, 0.01, 0.9, 0.999, 1e-8)


def _weights(*shape):
    return np.sin(np.arange(1.0, 1 + np.prod(shape))).reshape(shape)


def _recurrent(gates, units=3, features=2):
    return pack(units, SEED, features, _weights(gates * units * (features + units + 1)))


RBF = pack(1, 0.5, 3, 0.0)
SCALER = pack(True, True, 2, 9, [1, 2], [2, 4], [4, 16])
LOGISTIC = pack(0.1, 50, 0.0, 2, 0.5, [1, -2])
ATTENTION = pack(3, SEED, True, True, _weights(3, 3, 3))
ROWS = np.array([[0.0, 3.0], [1.0, 1.0], [1.0, 3.0]])
SEQUENCES = _weights(3, 4, 2)

# kind: (payload, the method that uses it, an input)
EXAMPLES = {
    kind: (payload, "predict", ROWS)
    for kind, payload in {
        "LINEAR_REGRESSION": pack(0.1, 50, 0.0, True, 2, 0.5, [1, -2]),
        "LOGISTIC_REGRESSION": LOGISTIC,
        "LASSO": pack(0.1, 50, 1e-4, 2, 0.5, [1, -2]),
        "LINEAR_SVM": pack(0.1, 50, SEED, 2, 0.5, [-1, 7], [1, -2]),
        "SVC": pack(RBF, 1.0, 1e-3, 50, SEED, 2, 2, [-1, 7], 3, ROWS, 1, [1, 0, -1], 0.5)
        + pack(True, -2.0, 0.1),
        "KERNEL_RIDGE": pack(2, 0.0, 2, 1.0, 0.1, 2, 3, ROWS, [1, 2, 3]),
        "KERNEL_PCA": pack(RBF, 1, 2, 3, 0.5, ROWS, [0.4, 0.5, 0.6], 2.0, [1, 0, -1]),
        "PCA": pack(1, 2, True, 5.0, [1, 2], 4.0, [0.6, 0.8]),
        "GAUSSIAN_MIXTURE": pack(2, 2, True, 9, -1.0, [0.4, 0.6], ROWS[:2], ROWS[1:]),
        "ISOLATION_FOREST": pack(2, 256, 0.1, SEED, 2, 9, 0.0, 2)
        + b"".join(nodes(*tree[:4], [0, 1, 3]) for tree in (A, B)),
        "KERNEL_DENSITY": pack(0.5, 0, 2, 3, ROWS),
        "STANDARD_SCALER": SCALER,
        "MIN_MAX_SCALER": pack(0.0, 1.0, True, 2, [0, 1], [1, 3], [1, 2], [1, 0.5], [0, -0.5]),
        "ONE_HOT_ENCODER": pack(1, 2, 3, True, 2, [0, 1], False, 0, 0, 2, 3),
        "SIMPLE_IMPUTER": pack(1, 0.0, 2, [5, 6]),
        "SELECT_K_BEST": pack(1, 0, 2, [0.5, 9], 1),
        "POLYNOMIAL_FEATURES": pack(2, False, True, 2),
        "KBINS_DISCRETIZER": pack(2, 0, 1, 2, [0, 0.5, 1], [1, 2, 3]),
        "PIPELINE": pipeline(
            step("inner", "PIPELINE", pipeline(step("scale", "STANDARD_SCALER", SCALER))),
            final=step("classify", "LOGISTIC_REGRESSION", LOGISTIC),
        ),
    }.items()
} | {
    "LABEL_ENCODER": (pack(2, [0, 1], 2, "no", "sí"), "transform", ROWS[:, :1]),
    "LSTM": (_recurrent(4), "forward", SEQUENCES),
    "GRU": (_recurrent(3), "forward", SEQUENCES),
    "VANILLA_RNN": (_recurrent(1), "forward", SEQUENCES),
    "SELF_ATTENTION": (ATTENTION, "forward", _weights(2, 4, 3)),
    "SEQUENCE_NETWORK": (
        pack(3, b"\3", _recurrent(1), b"\2", 3, SEED, -1, b"\4", ATTENTION, 1)
        + pack(2, 4, SEED, 3, _weights(8), training(0), 5.0),
        "predict",
        SEQUENCES,
    ),
    "CNN": (
        pack(training(), 5, 1, 2, 2, 2, 1, 1, 1, 1, SEED, 1, _weights(10), 2, 2, 2, 0, 0, 3)
        + pack(4, 3, 3, SEED, -1, 4, 2, 0, SEED, 3, _weights(8)),
        "predict",
        _weights(2, 1, 4, 5),
    ),
}
