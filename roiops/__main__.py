"""`python -m roiops`: the self-check, `run` and `link-mmcv`."""

import argparse
import sys
from collections.abc import Sequence

from roiops import __version__, _launcher
from roiops._adapters.mmcv import link
from roiops._self_check import check


def main(arguments: Sequence[str] = ()) -> int:
    if list(arguments[:1]) == ["run"]:
        _launcher.run(arguments[1:])
    parser = argparse.ArgumentParser(
        prog="python -m roiops", description="With no command, says what was built and checks each op."
    )
    parser.add_argument("--version", action="version", version=f"roiops {__version__}")
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("run", help=_launcher.SUMMARY)
    summary = "make an mmcv that has no compiled ops use ours, by writing mmcv/_ext.py"
    linking = commands.add_parser("link-mmcv", help=summary, description=summary)
    linking.add_argument("--undo", action="store_true", help="remove that file again")
    options = parser.parse_args(arguments)
    if options.command is None:
        return check()
    try:
        print(link.unlink() if options.undo else link.link())
    except link.LinkError as error:
        print(f"{linking.prog}: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
