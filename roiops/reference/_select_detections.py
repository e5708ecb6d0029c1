"""A detector's last stage."""

import torch
from torch import Tensor

from roiops.reference._nms import padded_nms


def select_detections(
    boxes: Tensor, scores: Tensor, iou_threshold: float, score_threshold: float | None, max_output: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    boxes = boxes if boxes.is_floating_point() else boxes.float()
    boxes = (boxes if boxes.dim() == 4 else boxes[:, :, None]).expand(*scores.shape, 4)
    labels = torch.arange(scores.shape[2], device=scores.device).expand_as(scores)
    boxes, scores, labels = (part.detach().flatten(1, 2) for part in (boxes, scores, labels))
    keep, counts = padded_nms(boxes, scores, iou_threshold, max_output, labels, score_threshold)
    images = torch.arange(len(keep), device=keep.device)[:, None]

    def kept(values: Tensor) -> Tensor:
        padding = values.new_zeros((len(values), 1, *values.shape[2:]))  # where an index of -1 leads
        return torch.cat([values, padding], dim=1)[images, keep]

    return kept(boxes), kept(scores), kept(labels), counts
