"""Make the benchmarks' real proposals: the output of our Faster R-CNN's RPN on 600×800 images.

By default a small detector is trained from random weights on the demo's generated scenes, with no download.
"""

import argparse
import itertools
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from xml.etree import ElementTree

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import to_tensor

import roiops
from benchmarks.inputs import HEIGHT, NMS_BOXES, NMS_THRESHOLD, PROPOSALS_NAME, STRIDE, WIDTH
from detector import FasterRCNN, ModelConfig, load_model
from detector.demo import SCENES
from detector.demo.scenes import write_scenes

STEPS = 400
_ZOOM = 3  # makes the scenes' objects about 130 pixels wide, a usual size in a 600×800 image
_TRUNK, _ANCHOR_SIZES = "mobilenetv3_small_100", (24, 48, 96, 192)


def _scenes(folder: Path, split: str) -> list[Path]:
    return sorted(folder.rglob(f"Annotations/{split}_*.xml"))


def _read_scene(labels: Path) -> tuple[Tensor, Tensor]:
    image = Image.open(labels.parents[1] / "JPEGImages" / f"{labels.stem}.jpg")
    boxes = [[float(corner.text or 0) for corner in box] for box in ElementTree.parse(labels).iter("bndbox")]
    return to_tensor(image.resize((image.width * _ZOOM, image.height * _ZOOM))), torch.tensor(boxes) * _ZOOM


def _train(scenes: Sequence[Path], steps: int) -> FasterRCNN:
    """`rcnn train` would fit two anchors a cell to shapes so alike, where detectors have nine or more."""
    torch.manual_seed(0)
    side = min(_read_scene(scenes[0])[0].shape[1:])
    config = ModelConfig(("shape",), trunk=_TRUNK, min_size=side, anchor_sizes=_ANCHOR_SIZES)
    model = FasterRCNN(config)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        image, boxes = _read_scene(scenes[step % len(scenes)])
        target = {"boxes": boxes, "labels": torch.ones(len(boxes), dtype=torch.int64)}
        loss = torch.stack(list(model([image], [target]).values())).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if (step + 1) % 50 == 0:
            print(f"step {step + 1}/{steps}: loss {loss.item():.3f}", file=sys.stderr)
    return model


def _mosaic(scenes: Sequence[Path]) -> Tensor:
    a, b, c, d = (_read_scene(scene)[0] for scene in scenes)
    return torch.cat([torch.cat([a, b], dim=2), torch.cat([c, d], dim=2)], dim=1)[:, :HEIGHT, :WIDTH]


def _from_scenes(steps: int) -> tuple[FasterRCNN, list[Tensor]]:
    with TemporaryDirectory() as folder:
        write_scenes(Path(folder), SCENES)
        unseen = _scenes(Path(folder), "test")
        return _train(_scenes(Path(folder), "train"), steps), [_mosaic(unseen[:4]), _mosaic(unseen[4:8])]


def _candidates(model: FasterRCNN, image: Tensor, left: int = 0, top: int = 0) -> tuple[Tensor, Tensor]:
    """Every anchor's box and score, with the grid of anchors starting at (`left`, `top`)."""
    batch = image[None, :, top:, left:]
    anchors, logits, deltas = model.rpn(model.features(batch, torch.tensor([batch.shape[2:]])))
    boxes = roiops.decode_boxes(deltas[0], anchors) + torch.tensor([left, top] * 2)
    boxes = boxes.clamp(min=0).minimum(torch.tensor([WIDTH, HEIGHT] * 2))
    large = (boxes[:, 2:] - boxes[:, :2] >= 1).all(dim=1)
    return boxes[large], logits[0, large].sigmoid()


@torch.no_grad()
def propose(model: FasterRCNN, image: Tensor) -> dict[str, np.ndarray]:
    """One image's arrays. A model with too few anchors also sees the image moved by parts of a cell."""
    model.eval()
    views = [_candidates(model, image)]
    if (parts := math.ceil(math.sqrt(NMS_BOXES / len(views[0][0])))) > 1:
        shifts = itertools.product([STRIDE * part // parts for part in range(parts)], repeat=2)
        views = [_candidates(model, image, *shift) for shift in shifts]
    boxes, scores = (torch.cat(column) for column in zip(*views, strict=True))
    best = scores.argsort(descending=True, stable=True)[:NMS_BOXES]
    boxes, scores = boxes[best], scores[best]
    keep = roiops.nms(boxes, scores, NMS_THRESHOLD)
    if len(boxes) < NMS_BOXES or len(keep) < 2000:
        raise ValueError(f"need 2,000 of {NMS_BOXES:,} boxes to survive NMS, got {len(keep)} of {len(boxes)}")
    rois = torch.nn.functional.pad(boxes[keep[:2000]], (1, 0))
    arrays = {"boxes": boxes, "scores": scores, "keep": keep, "rois_train": rois, "rois_test": rois[:300]}
    return {key: value.numpy() for key, value in arrays.items()}


def _read_image(path: Path) -> Tensor:
    return to_tensor(ImageOps.exif_transpose(Image.open(path)).convert("RGB").resize((WIDTH, HEIGHT)))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.proposals", description=__doc__)
    add = parser.add_argument
    add("--model", type=Path, help="a Faster R-CNN from `rcnn train`, in place of training one")
    add("--image", type=Path, help="the image for --model, which is resized to 600×800")
    add("--steps", type=int, default=STEPS, help="of training (default: %(default)s)")
    add("--out", type=Path, default=Path("results"), help=f"where {PROPOSALS_NAME} goes (default: results)")
    options = parser.parse_args(argv)
    if (options.model is None) != (options.image is None):
        parser.error("--model and --image go together")
    if options.steps < 1:
        parser.error(f"--steps must be 1 or more, got {options.steps}")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        if options.model:
            image, model = _read_image(options.image), load_model(options.model)
            if not isinstance(model, FasterRCNN):
                parser.error(f"{options.model} is a Fast R-CNN, which has no RPN")
            images, source = [image, image.flip(2)], f"`{options.model.name}` on `{options.image.name}`"
        else:
            model, images = _from_scenes(options.steps)
            source = f"our detector, trained for {options.steps} steps on generated scenes"
        found = {letter: propose(model, image) for letter, image in zip("ab", images, strict=True)}
    except Exception as error:  # the detector does not export the type of its errors
        parser.exit(1, f"{parser.prog}: {error}\n")
    arrays: dict[str, Any] = {f"{name}_{key}": value for name in found for key, value in found[name].items()}
    np.savez(path := options.out / PROPOSALS_NAME, source=source, **arrays)
    print(f"Wrote {path}: {len(arrays['a_keep']):,} of {NMS_BOXES:,} boxes survive NMS at {NMS_THRESHOLD}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
