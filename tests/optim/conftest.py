import pytest

from support.engines import BACKENDS, on_its_device, without_silent_declines
from support.triton_interpreter import is_interpreted

# The two emulated chips run the same source. tests/ascend holds both to the same steps.
_LONG = ("emulator:a2",)
# Triton's interpreter takes a tenth of a second for each step of each tensor. Without --long it
# runs only these, beside tests/gpu. A GPU runs all.
_QUICK_IN_THE_INTERPRETER = (
    "test_a_column_whose_sum_alone_overflows_is_noticed",
    "test_a_tiny_gradient_in_an_idle_column",
    "test_an_unclipped_update_that_would_overflow_is_skipped",
    "test_each_group_has_its_own_options",
    "test_missing_gradients_and_empty_parameters",
    "test_nan_reaches_the_weights_if_it_is_let_in",
    "test_special_values_survive",
)
# Each case of these would take it several minutes or more.
_BEYOND_THE_INTERPRETER = (
    "test_bfloat16_factors_do_not_stall",
    "test_int8_entries_far_below_their_runs_largest_move_as_far_as_in_float32",
    "test_is_a_drop_in_for_came_pytorch",
    "test_large_tensors_follow_float64",
    "test_narrow_momentum_does_not_stall",
)


def pytest_itemcollected(item):
    if hasattr(item, "callspec") and is_interpreted(item.callspec.params.get("backend")):
        if item.originalname in _BEYOND_THE_INTERPRETER:
            item.add_marker(pytest.mark.skip("too slow for Triton's interpreter"))
        if item.originalname not in _QUICK_IN_THE_INTERPRETER:
            item.add_marker(pytest.mark.long)
            item.add_marker(pytest.mark.timeout(900))


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.long] * (name in _LONG)) for name in BACKENDS]
)
def backend(request):
    """Every test that takes this holds each engine, on its own device, to the same property."""
    with on_its_device(request.param), without_silent_declines():
        yield request.param
