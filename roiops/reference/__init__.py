"""Each op in plain PyTorch: slow, short and independent of the kernels, to test them against.

They take the arguments of their namesakes, and check none of them. Each file ends in its sample calls.
"""

from roiops.reference._boxes import *  # noqa: F403
from roiops.reference._deformable import *  # noqa: F403
from roiops.reference._nms import *  # noqa: F403
from roiops.reference._pooling import *  # noqa: F403
