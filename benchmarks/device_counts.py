"""What a step asks of any device: calls, bytes and waits, counted at torch's dispatcher."""

import math
from functools import partial

from basalt_npu import CAME
from came_step import CAME_PYTORCH, GPT2, LORA, OTHER_CAMES, RESNET, Maker, Work, make_optimizer
from dispatcher import Costs
from harness import markdown

OURS = "ours"
RIVALS: dict[str, Maker] = {
    OURS: partial(CAME, backend="torch"),
    **{name: OTHER_CAMES[name] for name in (CAME_PYTORCH, "pytorch_optimizer, foreach")},
}
MATRICES = Work("ResNet-18's matrices, fp32", [shape for shape in RESNET.shapes if len(shape) > 1])


def count(maker: Maker, work: Work) -> tuple[object, ...]:
    optimizer = make_optimizer(maker, work)
    optimizer.step()
    with Costs() as costs:
        optimizer.step()
    per_weight = costs.bytes / sum(map(math.prod, work.shapes))
    return f"{costs.calls:,}", f"{per_weight:.0f}", costs.waits, f"{costs.peak / 2**20:.0f} MiB"


def counts_table() -> str:
    head = ("Case", "Optimizer", "Calls", "Bytes a weight", "Waits", "Temporaries")
    rows = [
        (work.name, name, *count(maker, work))
        for work in (GPT2, LORA, MATRICES)
        for name, maker in RIVALS.items()
    ]
    return markdown(head, rows)


if __name__ == "__main__":
    print(counts_table())
