"""Images into a batch, and detections back to the images' own sizes. The values are torchvision's exactly."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.models.detection import transform as theirs

from roiops._adapters.serving import are_boxes, together, upload
from roiops._adapters.torchvision.detection import tensors
from roiops._adapters.torchvision.detection.tensors import Sizes

Record = dict[str, Any]  # an image's targets or detections
_CANNOT_RESCALE = "the boxes or keypoints are missing, are not floats, or differ in dtype or device"


def _can_rescale(records: list[Record]) -> bool:
    if not all("boxes" in record for record in records):
        return False
    boxes, points = ([each[key] for each in records if key in each] for key in ("boxes", "keypoints"))
    return (
        are_boxes(*boxes)
        and together(*boxes, *points)
        and all(each.shape[2:] == (3,) and each.is_floating_point() for each in points)
        and all(len({each.dtype for each in group}) <= 1 for group in (boxes, points))
    )


def _rescale(records: list[Record], before: Sizes, after: Sizes) -> None:
    factors = [
        (new[1] / old[1], new[0] / old[0]) * 2 + (1.0,) for old, new in zip(before, after, strict=True)
    ]
    table = upload(factors, records[0]["boxes"].device, torch.float32)
    for key, columns in (("boxes", table[:, :4]), ("keypoints", table[:, None, 2:])):
        if images := [image for image, record in enumerate(records) if key in record]:
            values = [records[image][key] for image in images]
            counts = [len(each) for each in values]
            rows = [columns[i].expand(n, *columns.shape[1:]) for i, n in zip(images, counts, strict=True)]
            scaled = (torch.cat(values) * torch.cat(rows)).to(values[0].dtype)
            for image, part in zip(images, tensors.parts(scaled, counts), strict=True):
                records[image][key] = part


def _can_prepare(self: Any, images: list[Tensor]) -> bool:
    statistics = (self.image_mean, self.image_std)
    return (
        together(*images)
        and all(image.dim() == 3 and image.numel() and image.is_floating_point() for image in images)
        and len({(len(image), image.dtype) for image in images}) == 1
        and all(isinstance(each, (list, tuple)) and len(each) == len(images[0]) for each in statistics)
        and tensors.are_numbers(*self.image_mean, *self.image_std)
    )


def _resizing(self: Any, image: Tensor) -> dict[str, Any]:
    """The arguments of `interpolate`."""
    shorter = self.min_size[-1]
    if self.training:
        if len(self.min_size) == 1:
            torch.empty(1).uniform_()  # torchvision draws a number even where there is no choice
        else:
            shorter = self.torch_choice(self.min_size)
    if self.fixed_size is not None:
        return {"size": [self.fixed_size[1], self.fixed_size[0]]}
    factor = min(shorter / min(image.shape[1:]), self.max_size / max(image.shape[1:]))
    return {"scale_factor": factor, "recompute_scale_factor": True}


def _normalized(self: Any, images: list[Tensor], stacked: bool) -> list[Tensor]:
    """One `[B, C, H, W]` if `stacked`, or else a `[1, C, H, W]` for each image."""
    mean, spread = upload([self.image_mean, self.image_std], images[0].device, images[0].dtype)[..., None]
    if stacked:
        return [torch.stack(images).sub_(mean[..., None]).div_(spread[..., None])]
    pixels = torch.cat([image.flatten(1) for image in images], dim=1).sub_(mean).div_(spread)
    pieces = pixels.split([image.shape[1] * image.shape[2] for image in images], dim=1)
    return [piece.view(image.shape)[None] for piece, image in zip(pieces, images, strict=True)]


def _padded(groups: list[Tensor], multiple: int) -> Tensor:
    size = [
        int(math.ceil(max(group.shape[axis] for group in groups) / multiple) * multiple) for axis in (2, 3)
    ]
    if all(list(group.shape[2:]) == size for group in groups):
        return (torch.cat(groups) if len(groups) > 1 else groups[0]).contiguous()
    batch, start = groups[0].new_zeros(sum(map(len, groups)), groups[0].shape[1], *size), 0
    for group in groups:
        batch[start : start + len(group), :, : group.shape[2], : group.shape[3]] = group
        start += len(group)
    return batch


def prepare(self: Any, given: Any, targets: Any) -> tuple[Any, list[Record] | None] | str:
    images = list(given) if isinstance(given, (list, tuple, Tensor)) else []
    if not _can_prepare(self, images):
        return "the images differ in dtype or channels, or do not match image_mean and image_std"
    if targets is not None:
        if not isinstance(targets, (list, tuple)) or len(targets) != len(images):
            return "there is not one target for each image"
        if not _can_rescale(targets := [dict(target.items()) for target in targets]):
            return _CANNOT_RESCALE
    if self.training and self._skip_resize:
        groups = _normalized(self, images, tensors.alike(*images))
        batch = _padded(groups, self.size_divisible)
        return theirs.ImageList(batch, [tuple(image.shape[1:]) for image in images]), targets

    ways = [_resizing(self, image) for image in images]
    groups = _normalized(self, images, tensors.alike(*images) and all(way == ways[0] for way in ways))
    groups = [interpolate(group, mode="bilinear", **way) for group, way in zip(groups, ways, strict=False)]
    sizes = [tuple(group.shape[2:]) for group in groups for _ in range(len(group))]
    if targets is not None:
        _rescale(targets, [image.shape[1:] for image in images], sizes)
        for target, way in zip(targets, ways, strict=True):
            if "masks" in target:
                target["masks"] = interpolate(target["masks"][:, None].float(), **way)[:, 0].byte()
    return theirs.ImageList(_padded(groups, self.size_divisible), sizes), targets


def restore(self: Any, result: list[Record], sizes: Sizes, original_sizes: Sizes) -> list[Record] | str:
    if self.training:
        return result
    known = all(tensors.are_sizes(each, len(result)) for each in (sizes, original_sizes))
    if not known or not _can_rescale(result):
        return _CANNOT_RESCALE if known else "the image sizes are not pairs of positive integers"
    _rescale(result, sizes, original_sizes)
    for found, size in zip(result, original_sizes, strict=True):
        if "masks" in found:
            found["masks"] = theirs.paste_masks_in_image(found["masks"], found["boxes"], size)
    return result
