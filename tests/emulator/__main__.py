"""`python -m tests.emulator file.py args` runs a script with its CPU tensors sent through the CUDA kernels.

ROIOPS_THREAD_ORDER is forward, reverse or random (the default).
"""

import os
import runpy
import sys
from pathlib import Path

from tests.emulator import ORDERS, emulated

order = os.environ.get("ROIOPS_THREAD_ORDER", "random")
if len(sys.argv) < 2 or order not in ORDERS:
    sys.exit(__doc__)
del sys.argv[0]
with emulated(order):
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
        runpy.run_path(sys.argv[0], run_name="__main__")
