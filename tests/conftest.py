import gc
import os

import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():  # Triton reads this when it is imported, which torch may do.
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked long")


def _is_long(item):
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    return any(not mark.args or backend in mark.args for mark in item.iter_markers("long"))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[item for item in items if _is_long(item)])
        items[:] = [item for item in items if not _is_long(item)]
    gc.freeze()  # Otherwise every full collection walks all of torch and all the tests again.
