"""The optimizer's step under DeepSpeed ZeRO with the state offloaded, on GPT-2 small's shapes.

Two ranks have one thread each. Only the calls of the optimizer's ``step`` are timed, with their
all-reduces; DeepSpeed's own copying and clipping is the same for every optimizer. The first run
compiles DeepSpeed's CPU Adam, which takes a minute.
"""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

from basalt_npu import CAME
from came_step import ADAMW, FUSED_ADAMW, Maker
from harness import compare, interleave, markdown
from shapes import gpt2_small

WORLD = 2


def _offloaded(maker: Maker, stage: int) -> tuple[Callable[[], None], torch.optim.Optimizer]:
    import deepspeed

    model = torch.nn.ParameterList(torch.empty(s).uniform_(-0.03, 0.03) for s in gpt2_small())
    optimizer = maker(model.parameters(), lr=1e-4, weight_decay=0.01)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {
            "stage": stage,
            "offload_optimizer": {"device": "cpu", "pin_memory": False},
            "reduce_bucket_size": 10**6,
        },
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    zero = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[1]
    (partition,) = (
        zero.fp32_partitioned_groups_flat if stage == 3 else zero.single_partition_of_fp32_groups
    )
    partition.grad.uniform_(-0.01, 0.01)

    def step() -> None:
        zero._optimizer_step(0)
        dist.barrier()

    return step, optimizer


def _state_bytes(optimizer: torch.optim.Optimizer) -> int:
    values = [value for state in optimizer.state.values() for value in state.values()]
    return sum(value.nbytes for value in values if isinstance(value, torch.Tensor))


def _rows(stage: int, peers: dict[str, Maker]) -> list[tuple[object, ...]]:
    rivals = {name: _offloaded(maker, stage) for name, maker in {"ours": CAME, **peers}.items()}
    timings = interleave({name: step for name, (step, _) in rivals.items()})
    sizes = {name: _state_bytes(optimizer) for name, (_, optimizer) in rivals.items()}
    return [
        (*compare(str(stage), timings, peer).row(), f"{sizes['ours'] / sizes[peer]:.3f}")
        for peer in peers
    ]


def _rank(rank: int, folder: str, stage: int) -> None:
    os.environ.update(DS_ACCELERATOR="cpu", RANK=str(rank), LOCAL_RANK=str(rank))
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    import deepspeed

    torch.set_num_threads(1)
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=WORLD)
    # Its shared-memory collective would have to be compiled too, and is not timed.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    rows = _rows(stage, {"DeepSpeed's CPU Adam": DeepSpeedCPUAdam, ADAMW: FUSED_ADAMW})
    if rank == 0:
        Path(folder, "rows").write_text(json.dumps(rows), encoding="utf-8")
    dist.destroy_process_group()


def offload_table() -> str:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    rows = []
    for stage in (2, 3):
        with tempfile.TemporaryDirectory() as folder:
            spawn(_rank, (folder, stage), nprocs=WORLD)
            rows += json.loads(Path(folder, "rows").read_text(encoding="utf-8"))
    times = ("Our time", "Peer's time", "Our speed", "Quartiles")
    return markdown(("Stage", "Peer", *times, "Our state over the peer's"), rows)


if __name__ == "__main__":
    print(offload_table())
