"""One pass of a model over one view, in which no limit cuts a confident detection."""

import torch
from PIL import Image
from torch import Tensor

from detector import selective_search
from detector.model.config import MIN_SHOWN_SCORE
from detector.model.rcnn import RCNN, Detections, FasterRCNN
from detector.model.transforms import batch_boxes, resize_boxes, size_of
from detector.predict.counting import chosen, confident_scores, merged, reaching
from roiops import box_iou

CHUNK = 1000  # further proposals that the head takes at once
MIN_OBJECTNESS = 0.0  # the logit from which an anchor is proposed even beyond the limits
CROWD = 40  # confident objects from which all are: where objects touch, the RPN doubts real ones


class Search:
    """The steps of `detect_all`. They read no value into Python, so an export takes the same ones."""

    def __init__(self, model: RCNN, batch: Tensor, sizes: Tensor) -> None:
        self.model, self.sizes, self.features = model, sizes, model.features(batch, sizes)
        self.confident = confident_scores(model.config)
        self.just_unconfident = 0.99 * min(self.confident)

    def start(self, max_proposals: int | None = None) -> tuple[Detections, Tensor]:
        """The detections in the RPN's usual proposals, and the likely ones `[R, 4]` that its limits cut."""
        assert isinstance(self.model, FasterRCNN)
        anchors, logits, deltas = self.model.rpn(self.features)
        usual, count = self.model.propose(anchors, logits, deltas, self.sizes)
        found = self.classify(usual, count)
        unlikely = (logits[..., None] <= MIN_OBJECTNESS) & ~self.is_crowd(found)
        deltas = deltas.masked_fill(unlikely, -100)  # to boxes too small to keep
        limits = 2**31 - 1, max_proposals or len(anchors)
        likely, total = self.model.propose(anchors, logits, deltas, self.sizes, limits)
        places = torch.arange(limits[1], device=likely.device)
        return found, likely[0, (places >= count) & (places < total)]

    def classify(self, proposals: Tensor, count: Tensor, **limits: float) -> Detections:
        """The detections in the first `count` `[1]` of `proposals` `[1, R, 4]`. By default none is cut."""
        config = self.model.config
        limits = limits or {
            "max_detections": proposals.shape[1] * min(len(config.classes), 100),
            "score_threshold": min(config.score_threshold, self.just_unconfident),
        }
        boxes, labels, scores, _ = self.model.detect(self.features, self.sizes, proposals, count, **limits)
        return chosen({"boxes": boxes[0], "labels": labels[0], "scores": scores[0]}, labels[0] > 0)

    def is_crowd(self, found: Detections) -> Tensor:
        """Whether so much was found that any proposal beyond the limits may hold more."""
        return reaching(found, self.confident).sum() >= CROWD

    def new(self, more: Detections, found: Detections) -> Detections:
        """The confident detections of `more` that repeat none of `found` that is as good or scores 0.5."""
        more, found = (chosen(part, reaching(part, self.confident)) for part in (more, found))
        same = box_iou(more["boxes"], found["boxes"]) > self.model.config.detection_nms
        as_good = found["scores"] >= more["scores"].clamp(max=MIN_SHOWN_SCORE)[:, None]
        return chosen(more, (same & as_good & (more["labels"][:, None] == found["labels"])).sum(dim=1) == 0)


def detect_all(model: RCNN, pixels: Tensor, source: Image.Image) -> Detections:
    """The detections in `pixels` `[3, H, W]`, which is `source` at the model's scale.

    The model's usual proposals come first. The head then goes on through those that the limits cut, for as
    long as they hold confident objects that are new.
    """
    config, device = model.config, next(model.parameters()).device
    if model.training:
        raise RuntimeError("detection needs a model in eval mode; call .eval() first")
    search = Search(model, *model.batch([pixels.to(device)], resize=False))
    if config.has_rpn:
        found, further = search.start()
    else:
        boxes = resize_boxes(selective_search.search(source), source.size[::-1], size_of(pixels)).to(device)
        found = search.classify(*batch_boxes([boxes[: config.test_proposals[1]]]))
        further = boxes[config.test_proposals[1] :] if search.is_crowd(found) else boxes[:0]
    for start in range(0, len(further), CHUNK):
        new = search.new(search.classify(*batch_boxes([further[start : start + CHUNK]])), found)
        if not len(new["scores"]):
            break
        found = merged([found, new], config.detection_nms)
    return {key: value.cpu() for key, value in found.items()}
