"""The ``basalt-sim`` command: ``verify --export`` and ``verify --compare``, without torch."""

import argparse
import sys
from collections.abc import Sequence

from basalt_sim import __version__
from basalt_sim.common.commands import run_command, simulator_versions
from basalt_sim.conformance import command


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="basalt-sim", description="The NumPy simulator of the operator ApplyCamePart4."
    )
    parser.add_argument("--version", action="version", version=f"basalt-sim {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    verify = commands.add_parser("verify", help="check outputs from elsewhere on fixed cases")
    command.add_options(verify)
    verify.set_defaults(run=_verify)
    return run_command(parser, arguments)


def _verify(args: argparse.Namespace) -> int:
    command.check_options(args)
    if not (args.export or args.compare):
        raise ValueError("verify: give --export or --compare; basalt-npu checks back ends too")
    versions = {"basalt-sim": __version__, **simulator_versions()}
    return command.export_or_compare(args, lambda: {"versions": versions})


if __name__ == "__main__":
    sys.exit(main())
