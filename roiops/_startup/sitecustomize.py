"""Python imports this as it starts. Any Python may find it, so it keeps to syntax that all of them read."""

import os
import sys

if sys.version_info >= (3, 10):  # noqa: UP036
    __import__("roiops_hook").install()

# Step aside for the sitecustomize that this one hides. If there is none, Python ignores the ImportError.
sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]
_this = sys.modules.pop(__name__)
__import__(__name__)
