"""Collectives, bytes and time of a step on GPT-2 small's shapes under Shard(0), over gloo."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.multiprocessing.spawn import spawn

from basalt_npu import CAME
from came_step import ADAMW, FUSED_ADAMW, Maker
from harness import compare, interleave, markdown
from shapes import Shapes, gpt2_small


def predicted_bytes(shapes: Shapes) -> int:
    """What a rank puts into a step's all-reduces when every first axis is sharded."""
    return 4 * (10 + sum(2 * shape[1] + 5 if len(shape) == 2 else 2 for shape in shapes))


def _stepper(maker: Maker, mesh: DeviceMesh) -> Callable[[], object]:
    params = []
    for shape in gpt2_small():
        pair = [torch.empty(shape).uniform_(-0.01, 0.01) for _ in range(2)]
        pair = [distribute_tensor(t, mesh, [Shard(0)], src_data_rank=None) for t in pair]
        params.append(torch.nn.Parameter(pair[0]))
        params[-1].grad = pair[1]
    return maker(params, lr=1e-4, weight_decay=0.01).step


def _rank(rank: int, world: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world
    )
    mesh = init_device_mesh("cpu", (world,))
    sharded, peer = _stepper(CAME, mesh), _stepper(FUSED_ADAMW, mesh)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        sharded()
    sent = sum(call.args[0].nbytes for call in spy.call_args_list)
    assert sent == (predicted_bytes(gpt2_small()) if world > 1 else 0)

    timings = interleave(
        {"ours": lambda: (sharded(), dist.barrier()), ADAMW: lambda: (peer(), dist.barrier())}
    )
    if rank == 0:
        row = (world, spy.call_count, f"{sent:,}", *compare("", timings, ADAMW).row()[2:])
        Path(folder, "row").write_text(json.dumps(row), encoding="utf-8")
    dist.destroy_process_group()


def sharding_table() -> str:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    rows = []
    for world in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            spawn(_rank, (world, folder), nprocs=world)
            rows.append(json.loads(Path(folder, "row").read_text(encoding="utf-8")))
    counts = ("Ranks", "Collectives", "Bytes from each rank")
    return markdown((*counts, "Our time", "Fused AdamW's time", "Our speed", "Quartiles"), rows)


if __name__ == "__main__":
    print(sharding_table())
