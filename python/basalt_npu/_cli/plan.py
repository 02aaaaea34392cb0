"""``basalt-npu plan``: how the Ascend kernel would tile a shape, and what it would move."""

import argparse
import math

from basalt_sim import _emulator, emulator
from basalt_sim.contract import DTYPES, Operands

# The kernel's loops really run, at about one step for each row of a tile.
_MAX_STEPS = 2**27


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "plan",
        help="print the Ascend kernel's tiling of a shape, and its counts",
        description="Tile a shape as the Ascend 950 package does, and count what the kernel would "
        "do. These are counts from the emulator, not device times.",
    )
    parser.add_argument("rows", type=int, metavar="ROWS")
    parser.add_argument("cols", type=int, metavar="COLS")
    add = parser.add_argument
    add("--dtype", choices=DTYPES, default="float32", help="of param_in (default: %(default)s)")
    add("--m-dtype", choices=DTYPES, help="of m (default: --dtype)")
    add("--factor-dtype", choices=DTYPES, help="of r_in and c_in (default: --dtype)")
    add("--sum-r", action="store_true", help="sum_r is given, so no core sums r_in")
    add("--cores", type=int, default=emulator._CORES, help="vector cores (default: %(default)s)")
    add("--ub-bytes", type=int, default=emulator._UB_BYTES, help="per core (default: %(default)s)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    rows, cols = args.rows, args.cols
    if rows <= 0 or cols <= 0:
        raise ValueError(f"plan: ROWS and COLS must be positive, got {rows} and {cols}")
    if rows * -(-cols // 1024) > _MAX_STEPS:
        raise ValueError(
            f"plan: ROWS × ceil(COLS / 1024) must be at most 2^27, got {rows} × {cols}"
        )
    emulator._check_device(args.cores, args.ub_bytes)

    factor, scalar = args.factor_dtype or args.dtype, ("float32", [1])
    inputs = Operands(
        (args.dtype, [rows, cols]), (args.m_dtype or args.dtype, [rows, cols]),
        (factor, [rows]), (factor, [cols]), scalar, scalar, scalar,
        ("float32", [rows]), ("float32", [cols]), scalar, scalar if args.sum_r else None,
    )  # fmt: skip
    outputs = _emulator.infer(inputs)
    tiling = _emulator.tile(inputs, outputs, args.cores, args.ub_bytes)
    stats = emulator.Stats(**_emulator.count(inputs, args.cores, args.ub_bytes))
    least = sum(
        DTYPES[dtype].itemsize * math.prod(shape)
        for dtype, shape in filter(None, [*inputs, *outputs])
    )

    traffic = stats.gm_bytes_read + stats.gm_bytes_written
    grid = f"{tiling['cores'] // tiling['col_parts']} × {tiling['col_parts']}"
    lines = {
        "shape": f"{rows} × {cols}",
        "dtypes": f"param_in {args.dtype}, m {inputs.m[0]}, r_in and c_in {factor}",
        "cores": f"{stats.cores_used} of {args.cores}, in a grid of {grid}",
        "per core": f"{tiling['core_rows']} × {tiling['core_cols']}",
        "tile": f"{tiling['tile_rows']} × {tiling['tile_cols']}, double-buffered",
        "unified buffer": f"{stats.ub_bytes_used:,} of {args.ub_bytes:,} bytes",
        "bytes read": f"{stats.gm_bytes_read:,}",
        "bytes written": f"{stats.gm_bytes_written:,}",
        "traffic": f"{traffic / least:.3f} times the minimum of {least:,} bytes",
        "copy calls": f"{stats.copies:,}",
        "vector calls": f"{stats.vector_calls:,}",
    }
    for label, text in lines.items():
        print(f"{label:<16}{text}")
    return 0
