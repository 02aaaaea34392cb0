"""Train a model under FSDP2 with CAME. Nothing about the optimizer changes for the sharding.

torchrun --nproc-per-node 2 examples/sharded_training.py --checkpoint saved
torchrun --nproc-per-node 3 examples/sharded_training.py --checkpoint saved    # goes on from it
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from basalt_npu import CAME


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--checkpoint", type=Path, help="folder to resume from and to save into")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    teacher = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 8)).requires_grad_(False)
    model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 8))
    for part in (model[0], model):
        fully_shard(part, mesh=mesh)
    # With bias correction, AdamW's usual rate carries over.
    optimizer = CAME(model.parameters(), lr=1e-3, bias_correction=True)

    if options.checkpoint and (options.checkpoint / ".metadata").exists():
        weights, state = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=options.checkpoint)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)

    torch.manual_seed(1 + dist.get_rank())  # Each rank has data of its own.
    for step in range(options.steps + 1):
        x = torch.randn(64, 32)
        loss = nn.functional.mse_loss(model(x), teacher(x))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)

    if options.checkpoint:
        weights, state = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=options.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
    # With any optimizer, gloo's threads outlive the group. If one frees the last collective's
    # tensors while Python shuts down, the process aborts. So leave without that shutdown.
    os._exit(0)
