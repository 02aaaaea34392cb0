"""The ``basalt-npu`` command."""

import argparse
from collections.abc import Sequence

from basalt_npu import __version__
from basalt_npu._cli import demo, emulate, info, inspect, plan, verify
from basalt_sim.common.commands import run_command


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="basalt-npu", description="The CAME optimizer and its operator, ApplyCamePart4."
    )
    parser.add_argument("--version", action="version", version=f"basalt-npu {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (info, demo, plan, verify, emulate, inspect):
        command.register(commands)
    return run_command(parser, arguments)
