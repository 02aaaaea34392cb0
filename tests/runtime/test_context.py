"""Contexts, the graph's lifetime, and live statistics."""

import gc
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from basalt_npu import runtime as rt
from basalt_npu.runtime import Basalt, Graph, NativeContext, Tensor, _storage


@pytest.fixture
def basalt():
    """With the cycle collector off: reference counts alone must free everything."""
    gc.disable()
    with Basalt() as context:
        yield context
    gc.enable()


@pytest.fixture
def saved():
    """The tensors that torch's graphs hold for backward."""

    class Box:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            boxes.add(self)

    boxes = weakref.WeakSet()
    with torch.autograd.graph.saved_tensors_hooks(Box, lambda box: box.tensor):
        yield boxes


def test_stats_follow_tensors_and_operators(basalt):
    weight, x = basalt.parameter(3, 1), basalt.zeros(4, 3)
    assert basalt.stats() == (2, 60, 0)
    y = (x @ weight).relu()
    assert basalt.stats() == basalt.graph().stats() == (3, 76, 2)
    del y
    x.close()
    assert basalt.stats() == (1, 12, 0)


def test_forgetting_clear_graph_leaks_nothing(basalt, saved):
    model = rt.TransformerBlock(4, 8, dropout_probability=0.1)
    optimizer, x = rt.AdamW(model.parameters(), 1e-2), basalt.randn(2, 3, 4)
    idle, seen = basalt.stats(), set()
    for _ in range(5):
        loss = model(x).mse(x)
        loss.backward()
        optimizer.step()
        seen.add((basalt.stats(), len(saved), len(_storage._by_owner[basalt])))
    assert len(seen) == 1
    assert saved
    del loss
    assert (basalt.stats(), len(saved)) == (idle, 0)


def test_clear_graph_frees_the_graph_behind_held_results(basalt, saved):
    weight = basalt.parameter(data=[2.0])
    square = weight * weight
    loss = square.mse(basalt.zeros(1))
    loss.backward()
    assert (basalt.graph().size, bool(saved)) == (2, True)
    basalt.clear_graph()
    assert (basalt.graph().size, len(saved)) == (0, 0)
    assert (loss.item(), weight.grad().tolist()) == (16, [32])
    with pytest.raises(RuntimeError, match="graph was cleared"):
        loss.backward()
    (square * weight).backward()
    assert weight.grad().tolist() == [32 + 4]


def test_backward_keeps_the_graph_and_accumulates(basalt):
    weight = basalt.parameter(2, data=[1, 2])
    square = weight * weight
    square.backward()
    Graph.of(basalt).backward(square)
    assert weight.grad().tolist() == [4, 8]
    assert (square.requires_grad, square.grad().tolist()) == (True, [0, 0])
    weight.zero_grad()
    assert weight.grad().tolist() == [0, 0]


def test_closing_an_intermediate_leaves_the_graph_whole(basalt):
    weight = basalt.parameter(data=[3])
    with weight * 2 as double:
        loss = double * double
    loss.backward()
    assert weight.grad().tolist() == [24]
    double.close()
    with pytest.raises(RuntimeError, match="the tensor is closed"):
        double.relu()


def test_no_grad_records_nothing(basalt):
    weight = basalt.parameter(2)
    with rt.no_grad():
        result = weight.relu()
    assert (result.requires_grad, basalt.graph().size) == (False, 0)
    for root, cause in [(result, "no_grad"), (result.relu(), "no_grad"), (weight, "a leaf")]:
        with pytest.raises(RuntimeError, match=f"the result of a recorded operator, but .*{cause}"):
            root.backward()


def test_backward_from_a_result_of_constants_has_nothing_to_do(basalt):
    constant = basalt.zeros(1)
    result = constant.sigmoid()
    result.backward()
    assert (constant.grad_norm(), result.requires_grad, basalt.graph().size) == (0, False, 0)
    basalt.clear_graph()
    with pytest.raises(RuntimeError, match="backward needs"):
        result.backward()
    result.relu().backward()


def test_a_result_of_a_cleared_graph_does_not_pass_for_a_constant(basalt):
    output = basalt.parameter(1).relu()
    basalt.clear_graph()
    with pytest.raises(RuntimeError, match="graph was cleared"):
        output.mse(basalt.zeros(1)).backward()


def test_backward_through_a_graph_that_torch_freed_says_so(basalt):
    result = basalt.parameter(1).sigmoid()
    result.to_torch().backward()
    with pytest.raises(RuntimeError, match="torch's own backward, called without retain_graph"):
        result.backward()


LONG_CHAINS = """
import threading
from basalt_npu.runtime import Basalt, Tensor

def chain(basalt, extend):
    total = basalt.parameter(1)
    for _ in range(5000):
        total = extend(total)
    return total

def main():
    with Basalt() as basalt:
        loss = basalt.parameter(1).relu()
        total = chain(basalt, lambda total: total + loss)
        total.backward()
        print(basalt.stats().graph_nodes)
        del total
        chain(basalt, lambda total: Tensor.from_torch(total.to_torch() + 1))
        for free in (basalt.clear_graph, basalt.close):
            total = chain(basalt, Tensor.relu)
            free()
    print("freed")

threading.stack_size(256 * 1024)
threading.Thread(target=main).start()
"""


def test_a_long_chain_is_freed_without_recursion():
    """In its own process, since the fault is a crash. The small stack keeps the chains short."""
    result = subprocess.run([sys.executable, "-c", LONG_CHAINS], capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()) == (0, ["5001", "freed"]), result.stderr


def test_a_graph_block_clears_only_its_own_context(basalt):
    other = NativeContext()
    kept = Tensor.parameter(1, context=other).relu()
    with Graph() as graph:
        result = basalt.parameter(1).relu()
        assert graph.size == 1
        with pytest.raises(ValueError, match="root must belong to this graph's context"):
            graph.backward(kept)
    assert (graph.size, Graph(other).size, result.item()) == (0, 1, 0)


def test_contexts_do_not_mix(basalt):
    stranger = Tensor.parameter(1, 1, context=Basalt.create())
    with pytest.raises(ValueError, match="other must be in the context of the input"):
        basalt.zeros(1) + stranger
    with pytest.raises(ValueError, match="weight must be in the context"):
        rt.Linear(1, 1)(stranger)
    with pytest.raises(ValueError, match=r"parameters\[1\] must be in the context"):
        rt.SGD([basalt.parameter(1), stranger], 0.1)


def test_context_argument_reaches_every_tensor(basalt):
    other = Basalt()
    modules = [
        rt.TransformerBlock(2, 2, context=other),
        rt.SelfAttention(2, context=other),
        rt.DepthwiseSeparableConv2d(1, 1, 1, context=other),
        rt.BatchNorm2d(1, context=other),
        rt.Embedding(1, 1, context=other),
        other.group_norm(1, 1),
        other.linear(1, 1),
    ]
    assert other.stats().live_tensors == sum(len(module.state_dict()) for module in modules)
    assert basalt.stats().live_tensors == 0


def test_the_end_of_the_block_closes_everything():
    default = NativeContext.current()
    with Basalt() as basalt:
        tensor = Tensor.zeros(2)
        assert tensor.context is basalt.context is NativeContext.current()
        memory = weakref.ref(tensor.handle)
    assert NativeContext.current() is default
    assert (basalt.is_open, memory(), repr(tensor)) == (False, None, "Tensor[closed]")
    basalt.close()
    tensor.close()
    for use in (tensor.numpy, basalt.stats, basalt.clear_graph, lambda: basalt.zeros(1)):
        with pytest.raises(RuntimeError, match="context is closed"):
            use()
    with pytest.raises(RuntimeError, match="default context cannot be closed"):
        default.close()


def test_threads_hold_while_the_context_is_open():
    before = torch.get_num_threads()
    first = Basalt(threads=3)
    with Basalt(threads=1), Basalt() as automatic:
        assert (torch.get_num_threads(), automatic.threads) == (1, 0)
    assert torch.get_num_threads() == first.threads == 3
    second = Basalt(threads=5)
    first.close()
    assert torch.get_num_threads() == 5
    second.close()
    assert torch.get_num_threads() == before
    with pytest.raises(ValueError, match="threads must be from 0 to 256, got 257"):
        Basalt(257)


def test_each_thread_has_its_own_current_context():
    def work(count):
        with Basalt() as basalt:
            tensors = [Tensor.zeros(1).relu() for _ in range(count)]
            return basalt.stats().live_tensors, len(tensors)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, [300, 400])) == [(300, 300), (400, 400)]


def test_threads_may_enter_one_context_together(basalt):
    inside = threading.Barrier(2, timeout=30)

    def work(_):
        with basalt:
            inside.wait()
            return Tensor.zeros(1)

    with ThreadPoolExecutor(2) as pool:
        assert [tensor.context for tensor in pool.map(work, range(2))] == [basalt, basalt]
    assert basalt.is_open


def test_factories_make_what_they_name(basalt):
    optimizer = basalt.adamw([basalt.parameter(1)], 0.5)
    made = {
        rt.AdamW: optimizer,
        rt.SGD: basalt.sgd(optimizer.parameters, 0.5),
        rt.StepLR: basalt.step_lr(optimizer, 1, 0.5),
        rt.CosineAnnealingLR: basalt.cosine_annealing_lr(optimizer, 1, 0.125),
        rt.MSELoss: basalt.mse(),
        rt.L1Loss: basalt.l1_loss(),
        rt.SmoothL1Loss: basalt.smooth_l1_loss(0.5),
        rt.CrossEntropyLoss: basalt.cross_entropy(),
        rt.BCEWithLogitsLoss: basalt.bce_with_logits_loss(),
        rt.Sequential: basalt.sequential(),
        rt.ComputationGraph.Builder: basalt.computation_graph(),
        rt.Activation: basalt.activation(rt.Activation.Kind.TANH),
    }
    assert [type(value) for value in made.values()] == list(made)
    assert (made[rt.StepLR].step(), made[rt.CosineAnnealingLR].step()) == (0.25, 0.125)
    assert made[rt.SmoothL1Loss].beta == 0.5
    assert basalt.tensor([1, 2], 2, 1).numpy().tolist() == [[1], [2]]
