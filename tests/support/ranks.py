"""Runs a module's SCENARIOS on real processes, over loopback.

Starting ranks is the slow part, so one start serves all scenarios of a world size, and the ranks
are forked from a process that has done the imports.
"""

import importlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

SECONDS = 240


def launch(world, folder, module, left_out=()):
    """Return, for each scenario, the tracebacks of the ranks on which it failed."""
    paths = os.pathsep.join([str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    env = os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "support.ranks", str(world), str(folder), module, *left_out]
    with subprocess.Popen(command, env=env, start_new_session=True) as process:
        try:
            process.wait(SECONDS)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
    reports = [json.loads((folder / f"{world}-{rank}.json").read_text()) for rank in range(world)]
    return {
        name: [text for report in reports if (text := report.get(name, "did not run"))]
        for name in importlib.import_module(module).SCENARIOS[world]
    }


def _rank(rank, world, folder, scenarios):
    dist.init_process_group(
        "gloo",
        init_method=f"file://{folder}/store-{world}",
        rank=rank,
        world_size=world,
        timeout=timedelta(seconds=45),
    )
    report = {}
    for name, scenario in scenarios.items():
        try:
            scenario(folder)
            report[name] = ""
        except BaseException:
            report[name] = f"rank {rank}: {traceback.format_exc()}"
        (folder / f"{world}-{rank}.json").write_text(json.dumps(report))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch.
    world, folder, module, *left_out = sys.argv[1:]
    every = importlib.import_module(module).SCENARIOS[int(world)]
    arguments = int(world), Path(folder), {k: v for k, v in every.items() if k not in left_out}
    ranks = [
        multiprocessing.get_context("fork").Process(target=_rank, args=(rank, *arguments))
        for rank in range(int(world))
    ]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
