"""A step reuses the options that it has checked, so it must notice every way of changing them."""

import pytest
import torch

from basalt_npu import CAME
from support.came_cases import assert_identical, snapshot, train, weights


def test_a_value_that_changes_in_place_counts():
    lr, decay, betas = torch.tensor(1e-3), torch.tensor(0.0), [0.9, 0.999, 0.9999]
    in_place = CAME(weights([(5, 6)]), lr, betas=betas, weight_decay=decay)
    in_place.param_groups[0].update(betas=betas, weight_decay=decay)
    replaced = CAME(weights([(5, 6)]), lr.item())
    for optimizer in (in_place, replaced):
        train(optimizer, 2)
    lr.fill_(0.25), decay.fill_(0.5)
    betas[0] = 0.5
    replaced.param_groups[0].update(lr=0.25, weight_decay=0.5, betas=tuple(betas))
    assert_identical(*(snapshot(train(each, [2])) for each in (in_place, replaced)))


@pytest.mark.parametrize(
    "change", [{"lr": -1.0}, {"lr": float("nan")}, {"lr": True}, {"clip_threshold": True}], ids=str
)
def test_a_bad_value_is_refused_after_good_steps(change):
    optimizer = train(CAME(weights([(5, 6)]), 1.0), 2)
    optimizer.param_groups[0].update(change)
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(change))} must be"):
        optimizer.step()
