"""Compiles and "launches" a step's kernels for GPUs that are not there, and reports on the code.

It runs in a process of its own, since Triton cannot both interpret and compile in one:

    python -m support.triton_compiler '{"targets": ["sm_90"], "formats": [["float32", "int8"]]}'

"widths" keeps only the tiles of those widths.
"""

import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace
from unittest import mock

import torch

from basalt_npu.optim.engines.triton import _cuts
from basalt_npu.optim.engines.triton._launches import launches_of
from support.slots import slot_of

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
FIRST_SHAPES = [(600, 2100), (64, 8, 8), (99,)]
LATER_SHAPES = [(4097, 33), (16, 5000), (16, 16, 16), (1,), (4096,)]


def stand_in_driver(index, target, started):
    """What Triton asks of a GPU's driver. Each target is a device of its own."""

    def launcher_cls(source, metadata):
        def launch(*arguments):
            assert len(arguments) == 9 + len(source.signature)
            started.append(metadata.name)

        return launch

    utils = SimpleNamespace(
        load_binary=lambda *_: (1, 1, 0, 0, 1024),
        unload_module=lambda _: None,
        get_device_properties=lambda _: {"max_shared_mem": 48 * 1024},
    )
    return SimpleNamespace(
        get_current_device=lambda: index,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
        launcher_cls=launcher_cls,
        utils=utils,
    )


def seconds():
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def facts_of(kernel):
    """The 16-byte accesses in a kernel's code, its registers, and its bytes of spills."""
    import triton

    if code := kernel.asm.get("amdgcn"):
        wide = [
            len(re.findall(rf"(?:global|buffer)_{way}_dwordx4", code)) for way in ("load", "store")
        ]
        use = [
            re.search(rf"\.{name}: +(\d+)", code)[1]
            for name in ("vgpr_count", "private_segment_fixed_size")
        ]
    else:
        code = kernel.asm["ptx"]
        wide = [len(re.findall(rf"{way}\.global\.v4\.b32", code)) for way in ("ld", "st")]
        with tempfile.NamedTemporaryFile() as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            use = re.search(
                r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True)
            ).groups()
    names = ("wide_loads", "wide_stores", "registers", "stack")
    return dict(zip(names, [*wide, *map(int, use)], strict=True)) | {
        "atomics": "atom" in kernel.asm["ttgir"]
    }


def plan(shapes, dtype, momentum):
    params = [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]
    slots = [slot_of(param, momentum_dtype=momentum) for param in params]
    return launches_of(slots, [_cuts.cut_of(slot) for slot in slots])


def main(targets, formats, widths=None):
    os.environ.pop("TRITON_INTERPRET", None)
    import triton
    from triton.backends.compiler import GPUTarget

    dtypes = {"-".join(names): [getattr(torch, name) for name in names] for names in formats}
    plans = {name: plan(FIRST_SHAPES, *each) for name, each in dtypes.items()}
    later = {name: plan(LATER_SHAPES, *each) for name, each in dtypes.items()}
    for name in ("MATRIX_TILES", "FILTER_TILES") if widths else ():
        setattr(_cuts, name, tuple(tile for tile in getattr(_cuts, name) if tile[1] in widths))
    from basalt_npu.optim.engines.triton.kernels import launcher

    report, started = {}, []
    table = torch.empty(2, dtype=torch.int64, device="meta")
    for index, target in enumerate(targets):
        triton.runtime.driver.set_active(
            stand_in_driver(index, GPUTarget(*TARGETS[target]), started)
        )
        for name, launches in plans.items():
            start, kernels = seconds(), {}
            for launch in launches:
                items = torch.empty(launch.items.shape, dtype=torch.int32, device="meta")
                launcher.starter(launch, table, items)(stream=0)
                assert started.pop() == launch.kernel
                kernels[launch.kernel] = launcher.compiled(
                    launch, launcher.arguments_of(launch, table, items)
                )
            entry = {"seconds": seconds() - start}
            with mock.patch.object(triton.knobs.runtime, "jit_post_compile_hook") as compiled:
                for launch in later[name]:  # Other sizes, at addresses that are not aligned.
                    items = torch.from_numpy(launch.items)[1:]
                    launcher.compiled(
                        launch,
                        launcher.arguments_of(launch, torch.zeros(3, dtype=torch.int64)[1:], items),
                    )
            entry["later_compilations"] = compiled.call_count
            report[f"{target} {name}"] = entry | {
                "kernels": {k: facts_of(v) for k, v in kernels.items()}
            }
    print(json.dumps(report))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
