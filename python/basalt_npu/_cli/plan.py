"""``basalt-npu plan``: what the Ascend kernels would do for some shapes, without any data."""

import argparse
import re
from collections import Counter

from basalt_sim import emulator
from basalt_sim.common.scalars import integer
from basalt_sim.contract import DTYPES
from basalt_sim.emulator.operator_cost import plan_operator

# The kernel's loops really run, at about one step for each row of a tile.
_MAX_STEPS = 2**27
_MAX_COUNT = 999_999
# No size starts with 0: that is what a blank or a comma leaves of 4,096.
_SIZE = r"(?:0|[1-9]\d*)"
_WITH_THOUSANDS = r"[1-9]\d{0,2}(?:,\d{3})+"
_NUMBER = rf"(?:{_WITH_THOUSANDS}|{_SIZE})"
_SHAPE = re.compile(rf"(?:({_NUMBER})@)?({_NUMBER}(?:[xX×]{_NUMBER})*|{_SIZE}(?:,{_SIZE})+)")
_OPERATOR_FLAGS = ("factor_dtype", "sum_r", "ub_bytes")
_STEP_FLAGS = ("soc", "stochastic_rounding", "factoring")


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Add the command and its options."""
    parser = commands.add_parser(
        "plan",
        help="print what the Ascend kernels would do for some shapes",
        description="Count what ApplyCamePart4 would do for ROWS COLS on an Ascend 950, or the "
        "whole CAME step for a list of shapes. The figures come from the emulator: a time is an "
        "estimate, not a measurement.",
    )
    add = parser.add_argument
    add("rows", type=int, nargs="?", metavar="ROWS")
    add("cols", type=int, nargs="?", metavar="COLS")
    add("--dtype", choices=DTYPES, default="float32", help="of the weights (default: %(default)s)")
    add(
        "--m-dtype",
        choices=(*DTYPES, "int8"),
        help="of the momentum (default: --dtype; float32 for --step, which also takes int8)",
    )
    add("--cores", type=int, help="vector cores (default: the chip's)")

    add = parser.add_argument_group("ApplyCamePart4").add_argument
    add("--factor-dtype", choices=DTYPES, help="of r_in and c_in (default: --dtype)")
    add("--sum-r", action="store_true", default=None, help="sum_r is given, so no core sums r_in")
    add("--ub-bytes", type=int, help="unified buffer of each core (default: the chip's)")

    add = parser.add_argument_group("the whole step").add_argument
    add("--step", nargs="+", metavar="SHAPE", help="such as 768, 768x3072, or 12@768x3072 for 12")
    add("--soc", choices=("950", "a2"), help="a2 stands for A2 and A3 (default: 950)")
    add("--factoring", choices=("last_two", "matrix", "auto"), help="(default: last_two)")
    add(
        "--stochastic-rounding",
        action=argparse.BooleanOptionalAction,
        help="of 16-bit weights (default: on, as in CAME)",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """Print the plan that the arguments ask for."""
    if (args.rows is not None) if args.step else (args.cols is None):
        raise ValueError("plan: give either ROWS and COLS, or --step and a list of shapes")
    for name in _OPERATOR_FLAGS if args.step else _STEP_FLAGS:
        if getattr(args, name) is not None:
            needed = "ROWS and COLS, not --step" if args.step else "--step"
            raise ValueError(f"plan: --{name.replace('_', '-')} goes with {needed}")
    for label, text in (_step_lines if args.step else _operator_lines)(args).items():
        print(f"{label:<16}{text}".replace("\n", "\n" + 16 * " "))
    return 0


def _read_shapes(text: str) -> list[tuple[int, ...]]:
    """Commas separate thousands in a shape that has an x, and axes in one that has none."""
    match = _SHAPE.fullmatch(text)
    if match is None:
        raise ValueError(f"plan: a shape must look like 768x3072 or 12@768x3072, got {text!r}")
    count, shape = int((match[1] or "1").replace(",", "")), match[2]
    integer("plan: the count before @", count, 1, _MAX_COUNT)
    if re.fullmatch(_WITH_THOUSANDS, shape):
        raise ValueError(
            f"plan: {shape!r} may be one size or several. Write a size without commas, and put x "
            "between axes"
        )
    sizes = re.split("[xX×]", shape)
    if len(sizes) == 1:
        sizes = shape.split(",")
    return count * [tuple(int(size.replace(",", "")) for size in sizes)]


def _describe(shapes: list[tuple[int, ...]]) -> str:
    """A line for each shape that occurs, with its count."""
    return "\n".join(f"{count} of shape {shape}" for shape, count in Counter(shapes).items())


def _step_lines(args: argparse.Namespace) -> dict[str, str]:
    shapes = [shape for text in args.step for shape in _read_shapes(text)]
    soc, momentum = args.soc or "950", args.m_dtype or "float32"
    factoring, at_random = args.factoring or "last_two", args.stochastic_rounding is not False
    plan = emulator.plan_step(
        shapes, args.dtype, soc, momentum_dtype=momentum, cores=args.cores,
        stochastic_rounding=at_random, factoring=factoring,
    )  # fmt: skip
    if not plan.floor_bytes:
        raise ValueError(
            "plan: the kernel has nothing to do: each shape is empty or too wide for it"
        )
    stats = plan.stats
    traffic = (stats.gm_bytes_read + stats.gm_bytes_written) / plan.floor_bytes
    declined = f", of which the torch engine steps {len(plan.declined):,}" if plan.declined else ""
    return {
        "tensors": f"{len(shapes):,}{declined}",
        "shapes": _describe(shapes),
        "dtypes": f"weights and gradients {args.dtype}, momentum {momentum}",
        "chip": f"{soc}, with {stats.cores_used} of {plan.cores} cores in use",
        "launches": f"{stats.launches:,}",
        "workspace": f"{plan.workspace_bytes:,} bytes",
        "bytes read": f"{stats.gm_bytes_read:,}",
        "bytes written": f"{stats.gm_bytes_written:,}",
        "traffic": f"{traffic:.3f} times the floor of {plan.floor_bytes:,} bytes",
        "estimated time": f"{stats.estimated_seconds * 1e6:,.0f} µs, "
        f"{stats.estimated_seconds / plan.floor_seconds:.2f} times the floor's",
    }


def _operator_lines(args: argparse.Namespace) -> dict[str, str]:
    rows, cols = args.rows, args.cols
    if rows <= 0 or cols <= 0:
        raise ValueError(f"plan: ROWS and COLS must be positive, got {rows} and {cols}")
    if rows * -(-cols // 1024) > _MAX_STEPS:
        raise ValueError(
            f"plan: ROWS × ceil(COLS / 1024) must be at most 2^27, got {rows} × {cols}"
        )

    if args.m_dtype == "int8":
        raise ValueError("plan: --m-dtype int8 goes with --step")

    m, factor = args.m_dtype or args.dtype, args.factor_dtype or args.dtype
    cost = plan_operator(
        rows, cols, (args.dtype, m, factor), bool(args.sum_r), args.cores, args.ub_bytes
    )
    stats, tiling, least = cost.stats, cost.tiling, cost.floor_bytes
    traffic = stats.gm_bytes_read + stats.gm_bytes_written
    grid = f"{tiling['cores'] // tiling['col_parts']} × {tiling['col_parts']}"
    return {
        "shape": f"{rows} × {cols}",
        "dtypes": f"param_in {args.dtype}, m {m}, r_in and c_in {factor}",
        "cores": f"{stats.cores_used} of {cost.cores}, in a grid of {grid}",
        "per core": f"{tiling['core_rows']} × {tiling['core_cols']}",
        "tile": f"{tiling['tile_rows']} × {tiling['tile_cols']}, double-buffered",
        "unified buffer": f"{stats.ub_bytes_used:,} of {cost.ub_bytes:,} bytes",
        "bytes read": f"{stats.gm_bytes_read:,}",
        "bytes written": f"{stats.gm_bytes_written:,}",
        "traffic": f"{traffic / least:.3f} times the minimum of {least:,} bytes",
        "copy calls": f"{stats.copies:,}",
        "vector calls": f"{stats.vector_calls:,}",
        "estimated time": f"{stats.estimated_seconds * 1e6:,.1f} µs",
    }
