"""What the releases stored opens with the same calls, and continues as it did."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from basalt_npu import CAME
from support.came_cases import assert_identical, relative_error, weights
from support.released import (
    FOLDER,
    INT8_FOLDER,
    fit,
    make_int8_optimizer,
    make_model,
    make_optimizer,
    make_wide_model,
)

NEXT = torch.load(FOLDER / "next.pt", weights_only=True)
KEYS_OF_A_GROUP = {
    *("params", "lr", "eps", "clip_threshold", "betas", "weight_decay", "stochastic_rounding"),
    *("momentum_dtype", "factoring", "nonfinite", "maximize", "backend"),
    *("state_version", "nonfinite_count"),
}


def assert_continued(model):
    """Sums are added in another order than they were, which moves the last bit."""
    torch.testing.assert_close(list(model.parameters()), NEXT, rtol=0, atol=1e-7)


def test_a_pickled_optimizer():
    model, optimizer = pickle.loads((FOLDER / "optimizer.pickle").read_bytes())
    optimizer.load_state_dict(optimizer.state_dict())
    fit(model, optimizer, range(3, 5))
    assert_continued(model)
    optimizer.add_param_group({"params": weights([(4, 4)])})
    optimizer.step_param(model[0].weight, optimizer.param_groups[0])


def load(model, optimizer, folder, form):
    options = StateDictOptions(flatten_optimizer_state_dict=form == "flattened")
    weights, state = get_state_dict(model, optimizer, options=options)
    loaded = {"model": weights, "optimizer": state}
    checkpoint.load(loaded, checkpoint_id=folder / form)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=loaded["model"],
        optim_state_dict=loaded["optimizer"],
        options=options,
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("form", ["nested", "flattened"])
def test_a_distributed_checkpoint(form):
    model = make_model()
    optimizer = make_optimizer(model, lr=0.5)
    load(model, optimizer, FOLDER, form)
    group = optimizer.param_groups[0]
    assert group["momentum_dtype"] is torch.float32
    assert (group["stochastic_rounding"], group["nonfinite"]) == (True, "skip")
    fit(model, optimizer, range(3, 5))
    assert_continued(model)


def assert_continues_with_int8(model, optimizer):
    start = [param.detach().clone() for param in model.parameters()]
    fit(model, optimizer, range(3, 5))
    wanted = torch.load(INT8_FOLDER / "next.pt", weights_only=True)
    for got, want, before in zip(model.parameters(), wanted, start, strict=True):
        # The int8 codes are rounded with other noise than they were. The manual gives 3%.
        is_int8 = optimizer.state[got]["exp_avg"].dtype == torch.int8
        assert relative_error(got - before, want - before) < (0.03 if is_int8 else 1e-4)


def test_a_pickle_with_int8_momentum_and_bias_correction():
    model, optimizer = pickle.loads((INT8_FOLDER / "optimizer.pickle").read_bytes())
    assert optimizer.state[model[0].weight]["exp_avg"].dtype == torch.int8
    assert_continues_with_int8(model, optimizer)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("form", ["nested", "flattened"])
def test_a_distributed_checkpoint_with_int8_momentum_and_bias_correction(form):
    model = make_wide_model()
    optimizer = make_int8_optimizer(model, lr=0.5)
    load(model, optimizer, INT8_FOLDER, form)
    stored = torch.load(INT8_FOLDER / "sharded_state.pt", weights_only=True)
    assert_identical([optimizer.state[param] for param in model.parameters()], stored)
    assert_continues_with_int8(model, optimizer)


@pytest.mark.parametrize("backend", ["compiled", "fused"])
def test_a_stored_group_may_hold_what_new_ones_cannot(backend):
    model, optimizer = pickle.loads((FOLDER / "optimizer.pickle").read_bytes())
    optimizer.param_groups[0] |= {"backend": backend, "kahan": True, "rounding_seed": 7}
    saved = pickle.dumps((model, optimizer))
    model, optimizer = pickle.loads(saved)
    fit(model, optimizer, range(3, 5))
    assert_continued(model)


@pytest.mark.parametrize(
    "options",
    [{}, {"bias_correction": False, "foreach": None, "fused": True, "weight_decouple": True}],
)
def test_new_options_at_their_defaults_add_no_key(options):
    optimizer = CAME(weights([(4, 4)]), 1e-3, **options)
    assert optimizer.param_groups[0].keys() == KEYS_OF_A_GROUP
    assert optimizer.state_dict()["param_groups"][0].keys() == KEYS_OF_A_GROUP
