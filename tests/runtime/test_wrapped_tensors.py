"""Unusual torch tensors: 0-d parameters, and those with the lazy negation bit."""

import copy
import pickle

import numpy as np
import pytest
import torch

from basalt_npu import runtime as rt
from basalt_npu.runtime import Checkpoint, Tensor

OPTIMIZERS = [rt.SGD, rt.AdamW, rt.CAME]


class Scale(rt.Module):
    def __init__(self, source):
        self.w = Tensor.from_torch(source)

    def forward(self, input):
        return input * self.w


def train(module, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        module(Tensor.of([3])).mse(Tensor.of([1])).backward()
        optimizer.clamp_grad(25)
        optimizer.clip_grad_norm(20)
        optimizer.step()
    return module.w.item()


def negated(*values):
    """A tensor of ``values`` whose memory holds their negatives."""
    tensor = torch.complex(torch.zeros(len(values)), -torch.tensor(values).float()).conj().imag
    assert tensor.is_neg()
    return tensor


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(
    "make", [lambda: torch.tensor(2.0), lambda: negated(2)], ids=["0-d", "neg"]
)
def test_it_trains_and_resumes_like_a_plain_one(kind, make, tmp_path):
    sources = [make(), make(), torch.tensor([2.0])]
    with rt.no_grad():
        modules = [Scale(source.requires_grad_()) for source in sources]
    first, second, plain = [(module, kind(module.parameters(), 0.01)) for module in modules]
    assert train(*first) == train(*plain) == sources[0].item() < 2
    assert first[0].w.grad().tolist() == plain[0].w.grad().tolist() == [sources[0].grad.item()]
    Checkpoint.save(tmp_path / "run.ckpt", *first)
    Checkpoint.restore(tmp_path / "run.ckpt", *second)
    copies = [copy.deepcopy(first), pickle.loads(pickle.dumps(first))]
    assert {train(*run) for run in (first, second, *copies)} == {train(*plain)}


def test_a_0_d_parameter_has_shape_1_and_shares_its_gradient():
    source = torch.nn.Parameter(torch.tensor(2.0))
    tensor = Tensor.from_torch(source)
    assert (tensor.shape, tensor.rank, len(tensor)) == ((1,), 1, 1)
    assert tensor.numpy().shape == tensor.to_torch().shape == tensor.detach_copy().shape == (1,)
    (source * 3).backward()
    (tensor * 4).backward()
    tensor.sgd(1)
    assert source.item() == 2 - 7
    tensor.set_data([8])
    assert source.item() == 8


def test_a_parameter_that_is_unfrozen_later_is_found():
    source = torch.ones(1)
    module = Scale(source)
    assert module.parameters() == []
    source.requires_grad_()
    assert module.parameters() == [module.w]


def test_negated_values_are_read_and_overwritten_as_values():
    source = negated(1, 2)
    tensor, target = Tensor.from_torch(source), Tensor.zeros(2)
    target.set_data(source)
    stored = Checkpoint(0, 0, 0, 0, {"w": source}).state_dict["w"]
    clones = [tensor.detach_copy(), copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor))]
    for values in (tensor, Tensor.of(source), target, stored, tensor.relu(), tensor[:], *clones):
        assert np.asarray(values).tolist() == [1, 2]
    tensor.set_data([3, 4])
    assert source.tolist() == [3, 4]


def test_negated_indices_count_by_their_values():
    indices, table = Tensor.from_torch(negated(1)), Tensor.of([[0, 5], [7, 8]])
    assert indices.embedding(table).data().tolist() == table[indices].data().tolist() == [7, 8]
    assert table[:1].cross_entropy(indices).item() == pytest.approx(np.log1p(np.exp(-5)), rel=1e-4)


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("gradient", [(3,), (3, -4)], ids=["contiguous", "strided"])
def test_a_negated_gradient_steps_downhill_and_is_saved(kind, gradient, tmp_path):
    results = []
    for value in (negated(*gradient), torch.tensor(gradient).float()):
        module = Scale(torch.zeros(len(gradient), requires_grad=True))
        optimizer = kind(module.parameters(), 0.1)
        module.w.handle.grad = value
        assert module.w.grad().tolist() == list(gradient)
        optimizer.step_accumulated(2)
        Checkpoint.save(tmp_path / "run.ckpt", module, optimizer)
        optimizer.step()
        results.append(((tmp_path / "run.ckpt").read_bytes(), module.w.data().tolist()))
    assert results[0] == results[1]
    assert results[0][1][0] < 0
