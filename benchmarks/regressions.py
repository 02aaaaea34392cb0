"""Our step against itself, where a long run or a large model could slow it unnoticed.

These rows are for contributors, and are not published.
"""

from collections.abc import Iterator

import torch

from basalt_npu import CAME
from came_step import Work, make_optimizer
from harness import THREADS, Comparison, compare, interleave, table
from shapes import gpt2_blocks


def long_run() -> Iterator[Comparison]:
    """Rows that get no gradient for 1,000 steps, as rare tokens' embeddings do."""
    work = Work("2048×768, momentum decayed away", [(2048, 768)])
    idle, fresh = (make_optimizer(CAME, work) for _ in range(2))
    idle.step()
    idle.param_groups[0]["params"][0].grad[1:] = 0
    for _ in range(1000):
        idle.step()
    # 64 calls take in one flush of subnormals, and hide which rival found its tensors in the cache.
    timings = interleave({"ours": idle.step, "ours, fresh state": fresh.step}, 21, calls=64)
    yield compare(work.name, timings, "ours, fresh state")


def model_size() -> Iterator[Comparison]:
    """One model against ten of a tenth its size, so that neither side stays in the cache."""
    work = Work("One model of 20 GPT-2 blocks", gpt2_blocks(20))
    large = make_optimizer(CAME, work)
    small = [make_optimizer(CAME, work._replace(shapes=gpt2_blocks(2))) for _ in range(10)]
    peer = "ours, ten models of 2 blocks"
    timings = interleave({"ours": large.step, peer: lambda: [each.step() for each in small]}, 21)
    yield compare(work.name, timings, peer)


if __name__ == "__main__":
    torch.set_num_threads(THREADS)
    print(table([*long_run(), *model_size()]))
