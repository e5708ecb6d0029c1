"""Valid calls of every public op and module, for `python -m roiops` and the tests that all ops share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import roiops
from roiops._runtime.transforms import each_tensor, tensors_in

Samples = dict[str, tuple[Callable[..., Any], list[tuple[Any, ...]]]]


def samples(count: int = 20, channels: int = 3, seed: int = 0) -> Samples:
    """By public name: the function or module, and arguments in each form that it takes.

    Args:
        count: the boxes in a call, of which a tenth or so are pooled.
    """
    generator = torch.Generator().manual_seed(seed)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    corners = uniform(2, count, 2) * 60 - 4
    pairs = torch.cat([corners, corners + 2 + uniform(2, count, 2) * 40], dim=2)
    ranks, ids, deltas = (
        uniform(2, count),
        torch.arange(2 * count).view(2, -1) % 3,
        uniform(2, count, 4) - 0.5,
    )
    (boxes, others), scores, classes, few = pairs, ranks[0], ids[0], 3 + count // 10
    fine, coarse = uniform(2, channels, 14, 17) - 0.5, uniform(2, channels, 7, 9) - 0.5
    half = fine.half().contiguous(memory_format=torch.channels_last)
    rois, listed = torch.cat([classes[:few, None] % 2, boxes[:few]], dim=1), [boxes[:4], others[:3]]
    pyramid = [([fine, coarse], rois, 2, [0.25, 0.125]), ([fine, coarse], listed, (2, 3), [0.25, 0.125])]
    rpn = (deltas, torch.tensor([[70, 90], [60, 50]]), count // 2)
    weights = (10.0, 10.0, 5.0, 5.0)
    turned, turned_others = torch.cat(
        [corners, 2 + uniform(2, count, 2) * 40, uniform(2, count, 1) * 720 - 360], dim=2
    )
    turned_rois, turned_list = torch.cat([rois[:, :1], turned[:few]], dim=1), [turned[:4], turned_others[:3]]
    parts = uniform(2, channels * 4, 14, 17) - 0.5
    half_parts = parts.half().contiguous(memory_format=torch.channels_last)
    functions: dict[str, list[tuple[Any, ...]]] = {
        "roi_pool": [(fine, rois, 7, 0.25), (half, listed, (2, 3), 0.25), (fine, rois[:1], 2)],
        "roi_align": [(fine, rois, 7, 0.25), (half, listed, [2, 3], 0.25, 2, True), (fine, rois[:1], 2)],
        "pyramid_roi_pool": [(*pyramid[0], 20.0, 3), pyramid[1]],
        "pyramid_roi_align": [(*pyramid[0], 2, True, 20.0, 3), pyramid[1]],
        "roi_align_rotated": [(fine, turned_rois, 7, 0.25), (half, turned_list, [2, 3], 0.25, 2)],
        "pyramid_roi_align_rotated": [
            ([fine, coarse], turned_rois, 2, [0.25, 0.125], 2, 20.0, 3),
            ([fine, coarse], turned_list, (2, 3), [0.25, 0.125]),
        ],
        "ps_roi_align": [(parts, rois, 2, 0.25), (half_parts, listed, (1, 4), 0.25, 2)],
        "ps_roi_pool": [(parts, rois, 2, 0.25), (half_parts, listed, [4, 1], 0.25)],
        "nms": [(boxes, scores, 0.3), (boxes.double(), scores.half(), 0.3, 4)],
        "batched_nms": [(boxes, scores, classes, 0.3), (boxes, scores, classes > 0, 0.3, 4)],
        "padded_nms": [
            (pairs, ranks, 0.3, count // 2, ids, 0.2),
            (pairs.double(), ranks.half(), 0.3, count + 5),
        ],
        "soft_nms": [(boxes, scores), (boxes.double(), scores.half(), 0.3, "gaussian", 0.5, 0.1, classes, 4)],
        "select_detections": [
            (pairs, deltas + 0.5, 0.3, 0.4, count),
            (pairs.transpose(0, 1)[None].double(), ranks.T[None].half(), 0.3, 0.1, 4),
        ],
        "propose": [
            (boxes, ranks, *rpn, count, 0.5, 2.0, [count - few, few]),
            (boxes.double(), ranks.half(), *rpn, 4),
        ],
        "match_boxes": [(boxes, boxes[:few] + 3, 0.3, 0.7, True), (boxes.long(), others.double(), 0.1, 0.2)],
        "paste_masks": [
            (parts[0, :3, None, :5, :5].contiguous(), boxes[:3] / 8, (9, 7)),
            (half_parts[:, :1, :9, :9], others[:2].double(), 70),
        ],
        "grid_anchors": [(boxes[:3], (few, 5), (16.0, 8.0), 0.5), (boxes[:1].double(), 2, 4)],
        "box_iou": [(boxes, others[:few]), (pairs[:, :few].double(), others.long(), "xywh")],
        "box_iou_rotated": [(turned, turned_others[:few]), (turned.double(), turned_others, True, "first")],
        "nms_rotated": [(turned, scores, 0.3), (turned.double(), scores.half(), 0.3, 4)],
        "batched_nms_rotated": [(turned, scores, classes, 0.3), (turned, scores, classes > 0, 0.3, 4)],
        "encode_boxes": [(boxes, others, weights), (pairs.transpose(0, 1).contiguous(), others)],
        "decode_boxes": [(deltas[0], boxes, weights), (torch.cat([*deltas], dim=1).half(), boxes)],
    }
    maps = {"a": fine, "b": coarse}
    modules: list[tuple[torch.nn.Module, list[tuple[Any, ...]]]] = [
        (roiops.RoIPool((2, 3), 1), [(fine, rois), (fine, listed)]),
        (roiops.RoIAlign(2, 1, -1), [(fine, rois), (fine, listed)]),
        (
            roiops.MultiScaleRoIAlign(["a", "b"], 2, 2, canonical_scale=40),
            [(maps, listed, [(56, 68), (50, 60)])],
        ),
        (roiops.RoIAlignRotated(2, 1, -1), [(fine, turned_rois), (fine, turned_list)]),
        (roiops.PSRoIAlign(2, 1, -1), [(parts, rois), (parts, listed)]),
        (roiops.PSRoIPool(2, 1), [(parts, rois), (parts, listed)]),
        (roiops.AnchorGenerator([32], [1, 2], 16), [(fine,), ([fine],)]),
    ]
    table: Samples = {name: (getattr(roiops, name), calls) for name, calls in functions.items()}
    return table | {type(module).__name__: (module, calls) for module, calls in modules}


def results(op: Callable[..., Any], arguments: tuple[Any, ...]) -> list[Tensor]:
    """The outputs, and then the gradient of each argument that gets one."""
    arguments = each_tensor(
        lambda tensor: tensor.detach().requires_grad_(tensor.is_floating_point()), arguments
    )
    outputs = tensors_in(op(*arguments))
    if ends := [output for output in outputs if output.requires_grad]:
        weights = [
            (torch.arange(end.numel(), device=end.device) % 5 - 2).view_as(end).to(end) for end in ends
        ]
        sources = [tensor for tensor in tensors_in(arguments) if tensor.requires_grad]
        outputs += tensors_in(torch.autograd.grad(ends, sources, weights, allow_unused=True))
    return [output.detach() for output in outputs]
