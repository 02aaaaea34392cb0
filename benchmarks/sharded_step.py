"""Collectives, bytes and time of a step on GPT-2 small's shapes under Shard(0), over gloo."""

import os
import statistics
import tempfile
from collections.abc import Callable
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.multiprocessing.spawn import spawn

from basalt_npu import CAME
from harness import interleave, ratio_quartiles
from shapes import Shapes, gpt2_small


def predicted_bytes(shapes: Shapes) -> int:
    """What a rank puts into a step's all-reduces when every first axis is sharded."""
    return 4 * (10 + sum(2 * shape[1] + 5 if len(shape) == 2 else 2 for shape in shapes))


def _stepper(mesh: DeviceMesh | None) -> Callable[[], object]:
    params = []
    for shape in gpt2_small():
        pair = [torch.empty(shape).uniform_(-0.01, 0.01) for _ in range(2)]
        if mesh is not None:
            pair = [distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) for t in pair]
        params.append(torch.nn.Parameter(pair[0]))
        params[-1].grad = pair[1]
    return CAME(params, lr=1e-4).step


def _rank(rank: int, world: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world
    )
    sharded = _stepper(init_device_mesh("cpu", (world,)))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        sharded()
    sent = sum(call.args[0].nbytes for call in spy.call_args_list)
    assert sent == (predicted_bytes(gpt2_small()) if world > 1 else 0)

    # The first rank also steps the whole model as plain tensors, while the others wait.
    plain = _stepper(None) if rank == 0 else lambda: None
    timings = interleave(
        {
            "ours": lambda: (sharded(), dist.barrier()),
            "plain": lambda: (plain(), dist.barrier()),
        }
    )
    if rank == 0:
        low, median, high = ratio_quartiles(timings["ours"], timings["plain"])
        milliseconds = 1e3 * statistics.median(timings["ours"])
        with open(f"{folder}/row", "w", encoding="utf-8") as file:
            file.write(
                f"| {world} | {spy.call_count} | {sent:,} | {milliseconds:.0f} ms "
                f"| {median:.2f}× | {low:.2f} to {high:.2f} |"
            )
    dist.destroy_process_group()


def sharding_table() -> str:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    lines = [
        "| Ranks | Collectives | Bytes from each rank | Step | Against plain tensors | Quartiles |",
        "|---" * 6 + "|",
    ]
    for world in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            spawn(_rank, (world, folder), nprocs=world)
            with open(f"{folder}/row", encoding="utf-8") as file:
                lines.append(file.read())
    return "\n".join(lines)


if __name__ == "__main__":
    print(sharding_table())
