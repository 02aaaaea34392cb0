"""Offloading frees a flat buffer, and leaves the views into it with an address that is no null."""

import pytest
import torch

from basalt_npu import CAME, apply_came_part4_


@pytest.mark.parametrize("freed", [0, 1], ids=["parameter", "gradient"])
def test_the_step_refuses_them(freed):
    views = [torch.ones(2, 64, 64)[1] for _ in range(2)]
    views[0].grad = views[1]
    optimizer = CAME(views[:1], 1e-3)
    optimizer.step()
    views[freed].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"parameter 0 of group 0 .* storage was freed"):
        optimizer.step()


def test_the_operator_refuses_them():
    param, m = torch.ones(64, 64), torch.ones(2, 64, 64)[1]
    r, c, sum_u_r, sum_u_c = (torch.ones(64) for _ in range(4))
    m.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"m .* storage was freed"):
        apply_came_part4_(param, m, r, c, 0.0, 1e-3, 0.9, sum_u_r, sum_u_c, 1.0)
