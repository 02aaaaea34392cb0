"""A recorded step, replayed in the interpreter. As in a graph, only the device's work repeats."""

import functools
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from basalt_npu.optim._options import Numbers
from basalt_npu.optim.engines import _step_arrays
from basalt_npu.optim.engines.triton import UNCHECKED
from support.came_cases import assert_identical, random
from support.slots import slot_of, take_step

SHAPES = [(20, 24), (40,), (4, 3, 3)]


class Graph(TorchDispatchMode):
    """Notes copies and launches without running them, and refuses to read a tensor."""

    def __init__(self):
        super().__init__()
        self.work = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function == torch.ops.aten.copy_.default:
            self.work.append(functools.partial(function, *args))
            return args[0]
        assert function.is_view, f"{function} would allocate or wait during the capture"
        return function(*args, **(kwargs or {}))

    def capture(self, program, grads, numbers):
        def recorder(start):
            return lambda stream: self.work.append(functools.partial(start, stream=stream))

        starters = [(phase, recorder(start)) for phase, start in program._starters]
        with (
            mock.patch.object(program, "_starters", starters),
            mock.patch.object(_step_arrays, "is_capturing", return_value=True),
            self,
        ):
            take_step(program, grads, numbers)
        return self

    def replay(self):
        for work in self.work:
            work()


def test_replays_follow_the_rate_the_count_and_the_gradients(interpreter):
    def start():
        params = [random(shape, 0, torch.bfloat16) for shape in SHAPES]
        slots = [slot_of(param, momentum_dtype=torch.bfloat16) for param in params]
        return slots, UNCHECKED.bind(slots, [0] * len(slots))

    (slots, program), (twins, eager) = start(), start()
    lr, grads = torch.tensor(0.0), [torch.zeros(shape, dtype=torch.bfloat16) for shape in SHAPES]
    numbers, graphs = Numbers(lr, weight_decay=0.1, bias_correction=True), []
    # Eager steps between the replays must leave each graph's own inputs alone.
    for step, way in enumerate(["eager", "capture", 0, "eager", "capture", 0]):
        lr.fill_(1e-2 / (1 + step))
        for grad in grads:
            grad.copy_(random(grad.shape, step))
        if step == 2:
            grads[0][0, 0] = torch.nan
        take_step(eager, grads, numbers._replace(lr=lr.item()))
        if way == "eager":
            take_step(program, [grad.clone() for grad in grads], numbers)
        elif way == "capture":
            graphs.append(Graph().capture(program, grads, numbers))
            graphs[-1].replay()
        else:
            graphs[way].replay()
    assert_identical([(s.param, s.state) for s in slots], [(s.param, s.state) for s in twins])
    assert [each.tolist() for each in program.counts(wait=True)] == [[5, 6, 6], [1, 0, 0]]
