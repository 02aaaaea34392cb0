"""Small jobs under real DeepSpeed, for ranks that support.ranks has started."""

import copy
import functools
import gc
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

from basalt_npu import CAME


class Network(nn.Module):
    """Tied and frozen weights, a convolution, and matrices that suit int8 momentum.

    The sizes are odd, so that runs start and end inside rows and filters.
    """

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(67, 75)
        self.filters = nn.Conv2d(3, 5, 3)
        self.frozen = nn.Linear(45, 45).requires_grad_(False)
        self.wide = nn.Linear(45, 301)
        self.norm = nn.LayerNorm(301)
        self.narrow = nn.Linear(301, 75)
        self.head = nn.Linear(75, 67, bias=False)
        self.head.weight = self.embedding.weight
        self.gain = nn.Parameter(torch.tensor([0.3]))

    def forward(self, seed):
        tokens = torch.randint(67, (8,), generator=torch.Generator().manual_seed(seed))
        x = self.filters(self.embedding(tokens).view(-1, 3, 5, 5)).flatten(1).tanh()
        x = self.narrow(self.norm(self.wide(self.frozen(x))).tanh())
        return nn.functional.cross_entropy((self.head(x) * self.gain).float(), tokens * 7 % 67)


class Weights(nn.Module):
    """Weights whose gradients follow from a seed alone.

    Each is a few bits times a power of two that varies by row and by column. So the ranks' mean is
    exact in every dtype, and the factors differ from row to row.
    """

    def __init__(self, shapes):
        super().__init__()
        for index, shape in enumerate(shapes):
            values = torch.randint(-64, 65, shape) / 64
            self.register_parameter(f"weight{index}", nn.Parameter(values))
        self.shapes, self.poisoned = shapes, None

    def forward(self, seed):
        generator, loss = torch.Generator().manual_seed(seed), 0
        for index, (weight, shape) in enumerate(zip(self.parameters(), self.shapes, strict=True)):
            grad = torch.randint(-8, 9, shape, generator=generator) * 0.75
            for axis, size in enumerate(shape[-2:]):
                scales = 2.0 ** -(torch.arange(size) * (axis + 1) % 5)
                grad *= scales if axis or len(shape) == 1 else scales[:, None]
            if index == self.poisoned:
                grad.view(-1)[-1] = torch.nan
            loss = loss + (weight.float() * grad).sum()
        return loss


def model_of(shapes=None):
    torch.manual_seed(0)
    return Network() if shapes is None else Weights(shapes)


def groups_of(model):
    """Weights with weight decay, and the rest at another rate."""
    named = list(model.named_parameters())
    groups = [
        {"params": [each for each in named if "weight" in each[0]], "weight_decay": 0.1},
        {"params": [each for each in named if "weight" not in each[0]], "lr": 3e-3},
    ]
    return [group for group in groups if group["params"]]


def config(stage, offload=False, zero=None, **more):
    buckets = {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    zero = {"stage": stage, "stage3_param_persistence_threshold": 100, **buckets, **(zero or {})}
    if offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
    return {
        "train_micro_batch_size_per_gpu": 8,
        "gradient_clipping": 0.0,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **more,
    }


@functools.cache
def deepspeed():
    """DeepSpeed, on this rank's process group. Only ranks import it, which is slow."""
    rank, world = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_WORLD_SIZE=world)
    os.environ.update(DS_ACCELERATOR="cpu", TRITON_INTERPRET="1")  # Both are read on import.
    import deepspeed

    # On a CPU it would first compile a shared-memory collective. Gloo's will do.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    # It also refuses float16 unless the CPU has instructions for it, though torch needs none.
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
    deepspeed.utils.logger.setLevel("ERROR")
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    gc.freeze()  # DeepSpeed collects garbage often, which would walk all of torch each time.
    return deepspeed


def engine_of(model, optimizer, settings, **more):
    settings = copy.deepcopy(settings)
    return deepspeed().initialize(model=model, optimizer=optimizer, config=settings, **more)[0]


def start(model, settings, groups=groups_of, lr=1e-3, **options):
    """DeepSpeed's engine, with a CAME as its ``basic_optimizer``."""
    return engine_of(model, CAME(groups(model), lr, **options), settings)


def seed_of(step, part, rank):
    return 1000 * step + 10 * part + rank


def fit(engine, steps):
    for step in steps:
        for part in range(engine.gradient_accumulation_steps()):
            engine.backward(engine(seed_of(step, part, dist.get_rank())))
            engine.step()
    return engine


def fit_alone(model, steps, parts=1, clip=None, optimizer=None, **options):
    """The same job in one process, on the gradients of all ranks. Returns the optimizer."""
    optimizer = optimizer or CAME(groups_of(model), 1e-3, **options)
    ranks = range(dist.get_world_size())
    for step in steps:
        optimizer.zero_grad()
        losses = [model(seed_of(step, part, rank)) for part in range(parts) for rank in ranks]
        torch.stack(losses).mean().backward()
        if clip:
            assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        optimizer.step()
    return optimizer


def trained(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


def masters(engine):
    """The whole weights as the optimizer holds them. The ranks call this together."""
    named = [each for each in engine.module.named_parameters() if each[1].requires_grad]
    if engine.zero_optimization_stage() < 3 and named[0][1].dtype == torch.float32:
        return trained(engine.module)  # The call below is wrong under round_robin_gradients.
    gather = deepspeed().utils.safe_get_full_fp32_param
    return {name: gather(param).clone() for name, param in named}
