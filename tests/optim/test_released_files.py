"""What commit 0f496c2 stored opens with the same calls, and continues as it did."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

from basalt_npu import CAME
from support.came_cases import assert_identical, weights
from support.released import FOLDER, fit, make_model, make_optimizer

NEXT = torch.load(FOLDER / "next.pt", weights_only=True)
KEYS_OF_A_GROUP = {
    *("params", "lr", "eps", "clip_threshold", "betas", "weight_decay", "stochastic_rounding"),
    *("momentum_dtype", "factoring", "nonfinite", "maximize", "backend"),
    *("state_version", "nonfinite_count", "rounding_seed"),
}


def test_a_pickled_optimizer():
    model, optimizer = pickle.loads((FOLDER / "optimizer.pickle").read_bytes())
    optimizer.load_state_dict(optimizer.state_dict())
    fit(model, optimizer, range(3, 5))
    assert_identical(list(model.parameters()), NEXT)
    optimizer.add_param_group({"params": weights([(4, 4)])})
    optimizer.step_param(model[0].weight, optimizer.param_groups[0])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("form", ["nested", "flattened"])
def test_a_distributed_checkpoint(form):
    model = make_model()
    optimizer = make_optimizer(model, lr=0.5)
    options = StateDictOptions(flatten_optimizer_state_dict=form == "flattened")
    weights, state = get_state_dict(model, optimizer, options=options)
    loaded = {"model": weights, "optimizer": state}
    checkpoint.load(loaded, checkpoint_id=FOLDER / form)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=loaded["model"],
        optim_state_dict=loaded["optimizer"],
        options=options,
    )
    assert optimizer.param_groups[0]["momentum_dtype"] is torch.float32
    fit(model, optimizer, range(3, 5))
    # The two ranks added up their sums in another order than one process does.
    torch.testing.assert_close(list(model.parameters()), NEXT, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "options", [{}, {"bias_correction": False, "foreach": None, "fused": True}]
)
def test_new_options_at_their_defaults_add_no_key(options):
    optimizer = CAME(weights([(4, 4)]), 1e-3, **options)
    assert optimizer.param_groups[0].keys() == KEYS_OF_A_GROUP
    assert optimizer.state_dict()["param_groups"][0].keys() == KEYS_OF_A_GROUP
