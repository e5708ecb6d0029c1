"""The `rcnn` command. Nothing heavy is imported until its arguments are parsed."""

import ctypes
import io
import logging
import os
import platform
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from detector.cli.arguments import build_parser
from detector.errors import DetectorError
from detector.extras import install_command
from detector.text import printable_lines


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status."""
    args = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name may not fit the output's encoding
    # Pillow warns of images well below the limit that `detector.data.images` enforces.
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")
    warnings.formatwarning = lambda message, *_, **__: f"rcnn: {printable_lines(str(message))}\n"
    logging.getLogger("timm").setLevel(logging.ERROR)  # it lists the weights that a backbone leaves unused
    _keep_freed_memory()
    try:
        import_module(f"{__name__}.{args.module}").run(args)
        sys.stdout.flush()
    except ModuleNotFoundError as error:
        return _fail(f"{error}; install the detector's libraries with: {install_command('detector')}")
    except BrokenPipeError:  # as in `rcnn inspect DATA | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except DetectorError as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return _fail("interrupted", status=130)
    return 0


def _keep_freed_memory() -> None:
    """glibc returns each large block to the system, and fetching it again takes up to a third of a pass."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        for setting, value in ((trim_threshold, -1), (mmap_max, 0)):
            ctypes.CDLL(None).mallopt(setting, value)


def _fail(message: str, status: int = 1) -> int:
    print(f"rcnn: {printable_lines(message)}", file=sys.stderr)
    return status
