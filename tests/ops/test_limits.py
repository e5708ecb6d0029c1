"""Input past a documented limit is refused before anything is allocated for it."""

import resource
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

import roiops
from roiops._ops.boxes.match_boxes import match_with_overlaps
from tests.ops.helpers import on
from tests.ops.tables import CALLS

HUGE = 2**31
pytestmark = [
    on("cpu", fixture="device_backend"),
    pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's memory"),
]


@pytest.fixture(autouse=True)
def little_memory(device_backend):
    """An op that does allocate then fails with a RuntimeError, and does not take the machine with it."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


def huge(*shape, dtype=torch.float32):
    return torch.zeros((), dtype=dtype).expand(shape)


def enlarged(arguments):
    """The call with one dimension of one tensor expanded, for each, and with all of that size expanded."""
    leaves, structure = tree_flatten(arguments)
    axes = [(at, dim) for at, x in enumerate(leaves) if torch.is_tensor(x) for dim in range(x.dim())]
    for at, dim in axes:
        alike = [(i, j) for i, j in axes if leaves[i].shape[j] == leaves[at].shape[dim]]
        for chosen in ([(at, dim)], alike):
            shapes = {
                i: [HUGE if (i, j) in chosen else n for j, n in enumerate(leaves[i].shape)] for i, _ in chosen
            }
            if all(shape.count(HUGE) == 1 for shape in shapes.values()):
                changed = [
                    huge(*shapes[i], dtype=x.dtype) if i in shapes else x for i, x in enumerate(leaves)
                ]
                yield tree_unflatten(changed, structure), shapes


# The images of a batch have no limit. These are the position and rank of a tensor that begins with them.
BATCHED = {"padded_nms": (0, 3), "select_detections": (1, 3), "propose": (1, 2), "box_iou": (0, 3)}


@pytest.mark.parametrize("name", sorted(set(CALLS) - {"AnchorGenerator"}))
def test_every_size_of_every_tensor(name):
    op, calls = CALLS[name]
    at, rank = BATCHED.get(name, (None, None))
    cases = [case for arguments in calls for case in enlarged(arguments)]
    assert cases
    for arguments, shapes in cases:
        if not (at in shapes and len(shapes[at]) == rank and shapes[at][0] == HUGE):
            with pytest.raises(ValueError, match=r"2,?147,?483,?648|at most"):
                op(*arguments)


@pytest.mark.parametrize(
    ("fmt", "width"), [("xyxy", 4), ("xywh", 4), ("cxcywh", 4), ("cxcywhr", 5), ("xywhr", 5), ("xyxyxyxy", 8)]
)
@pytest.mark.parametrize("shapes", [([HUGE], [2]), ([2], [HUGE]), ([3, HUGE], [0])], ids=str)
def test_every_format(fmt, width, shapes):
    with pytest.raises(ValueError, match="at most 2,147,483,584"):
        roiops.box_iou(*(huge(*shape, width) for shape in shapes), fmt)


BOX, MAP = torch.zeros(1, 4), torch.zeros(2, 1, 4, 4)
OTHERS = {
    "a list's total": lambda: roiops.roi_align(MAP, [huge(HUGE // 2, 4)] * 2, 1),
    "a level that is cast": lambda: roiops.MultiScaleRoIAlign(["a", "b"], 2, 2)(
        {"a": MAP, "b": huge(2, 1, HUGE, 2, dtype=torch.half)}, [BOX], [(16, 16)]
    ),
    "a map for anchors": lambda: roiops.AnchorGenerator([32], [1], 16)(huge(HUGE, 1)),
    "sampling_ratio": lambda: roiops.roi_align(MAP, [huge(2**10, 4)], 2**14, 1.0, 1025),
    "a mask's side": lambda: roiops.paste_masks(huge(1, 1, 2**14 + 1, 2**14 + 1), BOX, 2**20),
    "scores for each image": lambda: roiops.select_detections(
        huge(1, 2**16, 4), huge(1, 2**16, 2**15), 0.5, None, 2**30
    ),
    "levels of anchors": lambda: roiops.propose(
        BOX, BOX[:, :1], BOX[None], BOX[:, :2], 1, 2**30, level_sizes=[1] + [0] * 8
    ),
    "match_with_overlaps": lambda: match_with_overlaps(huge(HUGE, 4), BOX, 0.3, 0.7, False),
}


@pytest.mark.parametrize("case", OTHERS)
def test_limits_that_no_one_size_reaches(case):
    with pytest.raises(ValueError, match=r"at most|1 to"):
        OTHERS[case]()
