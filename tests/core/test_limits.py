"""Small files that ask for much memory or time are refused, whichever layers share the cost."""

import subprocess
import sys

import numpy as np
import pytest

from basalt_npu.core import ModelKind
from support.core_models import Allocations, container
from support.core_payloads import LOGISTIC, SEED, pack, pipeline, step, training

FLATTEN, POOL = pack(3), pack(2, 1, 1, 1, 1)


def conv(filters, height=1, width=1, stride=1):
    return pack(1, filters, height, width, stride, stride, 1, 5, SEED, -1)


def dense(units):
    return pack(4, units, 3, SEED, -1)


def cnn(*layers):
    return "CNN", pack(training(), len(layers), *layers), (1, 1, 28, 28)


def sequence_network(layers, units=1):
    payload = pack(len(layers), *layers, 0, units, 0, SEED, -1, training(), 1.0)
    return "SEQUENCE_NETWORK", payload, (1, 9, 1)


def chain(*steps):
    return "PIPELINE", pipeline(*steps), (1, 1)


def finals(depth):
    inner = step("", "LOGISTIC_REGRESSION", LOGISTIC)
    for _ in range(depth):
        inner = step("", "PIPELINE", pipeline(final=inner))
    return inner


def powers(degree, features=1):
    return step("", "POLYNOMIAL_FEATURES", degree, False, False, features)


# name: (kind, payload, the input's shape, a part of the outcome)
FILES = {
    "window": (*cnn(conv(1, 4096, 4096), FLATTEN), "operations"),
    "smaller window": (*cnn(conv(1, 1024, 1024), FLATTEN), "operations"),
    "padding": (*cnn(conv(1, 1, 2**24, stride=28), FLATTEN), "intermediate values"),
    "filters": (*cnn(conv(2**18), FLATTEN), "intermediate values"),
    "pools": (*cnn(conv(512), *[POOL] * 500, FLATTEN), "operations"),
    "dense layers": (*cnn(FLATTEN, *[dense(4096)] * 200), "draws at most"),
    "dense layers on this input": (*cnn(FLATTEN, dense(4000), dense(4000)), "draws at most"),
    "recurrent layers": (*sequence_network([pack(b"\1", 1000, SEED, -1)] * 999), "draws at most"),
    "attention": (*sequence_network([pack(b"\4", 2000, SEED, True, False)] * 9), "draws at most"),
    "head": (*sequence_network([], 2**24), "intermediate values"),
    "final estimators": (*chain(*[finals(30)] * 400), "at most 10000 steps"),
    "polynomials": (*chain(powers(10**6), *[powers(1, 10**6)] * 5000), "1000000 terms in all"),
    "idle steps": (*chain(powers(10**6), *[step("", "PIPELINE", pipeline())] * 9000), "(1000000,)"),
}

CAPPED = """
import ast, resource, sys, time
import numpy as np
from basalt_npu.core import load_model

with open("/proc/self/statm") as status:
    mapped = int(status.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (256 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 8,) * 2)
for path, shape in ast.literal_eval(sys.argv[1]):
    try:
        model = load_model(path)
        print(model.reason or model.predict(np.ones(shape)).shape)
    except ValueError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_costly_files_end_within_a_cap_on_memory_and_processor_time(tmp_path):
    cases = []
    for name, (kind, payload, shape, _) in FILES.items():
        (tmp_path / name).write_bytes(container(ModelKind[kind], payload))
        cases.append((str(tmp_path / name), shape))
    command = [sys.executable, "-c", CAPPED, repr(cases)]
    outcomes = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    for name, outcome in zip(FILES, outcomes.splitlines(), strict=True):
        assert FILES[name][-1] in outcome, name


def test_an_ordinary_network_without_weights_runs(stored):
    halve = pack(2, 2, 2, 0, 0)
    layers = conv(64, 3, 3), conv(64, 3, 3), halve, conv(128, 3, 3), halve, FLATTEN, dense(10)
    kind, payload, shape = cnn(*layers)
    assert stored(kind, payload).predict(np.ones(shape)).shape == (1, 10)


def test_a_large_stored_window_is_copied_a_part_at_a_time(stored):
    layer = pack(1, 1, 1, 20_000, 1, 1, 1, 0, SEED, 1, np.ones(20_000), 0.0)
    model = stored("CNN", training(), 2, layer, FLATTEN)
    with Allocations() as allocations:
        assert model.predict(np.ones((1, 1, 1, 500))).tolist() == [[500] * 500]
    assert allocations.peak < 8 << 20  # The windows of the one row take 80 MB.
