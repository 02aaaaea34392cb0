"""Stand-ins for the trainers that put other tensors in the place of an optimizer's parameters."""

import weakref

import pytest
import torch

from basalt_npu import CAME
from support.came_cases import assert_identical, parameters, snapshot, train, weights

SHAPES = [(16, 24), (16,), (8, 16), (8,)]
CAUSE_AND_WAY_OUT = "replaced by flat.*fully_shard"


def flatten(optimizer, ranks=1):
    """As Megatron's optimizer does: each group gets this rank's part of one flat vector."""
    for group in optimizer.param_groups:
        flat = torch.cat([param.detach().flatten() for param in group["params"]])
        group["params"] = [flat.chunk(ranks)[0].clone().requires_grad_()]
    return optimizer


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize(
    ("groups", "ranks"),
    [
        ([SHAPES], 1),
        ([SHAPES], 2),
        ([SHAPES[::2], SHAPES[1::2]], 2),
        ([[(16, 24)]], 1),
        ([[(16,), (8,)]], 1),
    ],
    ids=["whole", "a part", "two groups", "one matrix", "vectors"],
)
def test_flat_vectors_are_refused_before_anything_moves(groups, ranks, steps_before):
    optimizer = CAME([{"params": weights(shapes)} for shapes in groups], 1e-3)
    before = snapshot(flatten(train(optimizer, steps_before), ranks))
    with pytest.raises(ValueError, match=CAUSE_AND_WAY_OUT):
        train(optimizer, 1)
    assert_identical(snapshot(optimizer), before)


def test_a_trainer_that_shows_one_flat_group_at_a_time_is_refused():
    optimizer = flatten(CAME([{"params": weights(SHAPES[i::2])} for i in (1, 0)], 1e-3))
    optimizer.param_groups[1]["params"] = []
    with pytest.raises(ValueError, match=CAUSE_AND_WAY_OUT):
        train(optimizer, 1)


def test_parameters_that_are_flattened_in_place_are_refused():
    optimizer = CAME(weights(SHAPES), 1e-3)
    for param in parameters(optimizer):
        param.data = param.data.flatten()
    with pytest.raises(ValueError, match=CAUSE_AND_WAY_OUT):
        train(optimizer, 1)


def test_a_state_that_was_trained_on_flat_vectors_does_not_load_into_them():
    saved = train(CAME(weights([(536,)]), 1e-3), 1).state_dict()
    with pytest.raises(ValueError, match=CAUSE_AND_WAY_OUT):
        flatten(CAME(weights(SHAPES), 1e-3)).load_state_dict(saved)


@pytest.mark.parametrize(
    "shapes",
    [SHAPES, SHAPES[::-1], [(20, 24), *SHAPES[1:]], [*SHAPES, (5,)], SHAPES[:2], SHAPES[1::2]],
    ids=["master copies", "reordered", "resized", "one more", "fewer", "only the biases"],
)
def test_other_replacements_step_as_if_they_had_been_given(shapes):
    optimizer = CAME(weights(SHAPES, torch.bfloat16), 1e-3)
    optimizer.param_groups[0]["params"] = weights(shapes)
    assert_identical(snapshot(train(optimizer, 2)), snapshot(train(CAME(weights(shapes), 1e-3), 2)))


@pytest.mark.parametrize("how", ["in the list, at once", "with the list, by the next step"])
def test_a_parameter_that_was_replaced_is_freed(how):
    optimizer = CAME(weights(SHAPES), 1e-3)
    old = weakref.ref(parameters(optimizer)[0])
    if how == "in the list, at once":
        optimizer.param_groups[0]["params"][:] = weights(SHAPES)
    else:
        optimizer.param_groups[0]["params"] = weights(SHAPES)
        train(optimizer, 1)
    assert old() is None
