"""The scale at which a model is shown an image.

An image of another size than the training images may be a wider field, to be resized as they were, or a
sharper picture, to be brought to their size, or some of both. The model is tried on parts of it at each.
"""

import math

import numpy as np
import torch
from PIL import Image

from detector.model.config import MIN_SHOWN_SCORE, ModelConfig
from detector.model.rcnn import RCNN
from detector.model.transforms import input_scale
from detector.predict.counting import confident_scores
from detector.predict.tiles import Span, View

ALIKE = 1.25  # the factor between two scales that training's jitter covers
STEP = 1.6  # at most this factor lies between the scales that are tried
PLAIN_ODDS = 1.1  # for a wider field or a sharper picture, against some of both
FAMILIAR_ODDS = 1.5  # for the training scale, if both wider and narrower fields were trained on
WINDOW = 512  # the side of a part, in the model's pixels
MAX_WINDOWS = 4
ENOUGH = 8  # confident detections to judge a scale by
DOUBTFUL_SCORE = 0.1


def choose_scale(model: RCNN, image: Image.Image) -> float:
    """The scale at which the model is most confident of what it sees."""
    odds = candidates(model.config, image.size[::-1])
    if len(odds) > 1:
        odds = {scale: odd * _confidence(View(model, image, scale)) for scale, odd in odds.items()}
    # If no part shows anything, it may be a wide field with few objects. That scale comes first.
    return max(odds, key=odds.__getitem__)


def candidates(config: ModelConfig, size: tuple[int, int]) -> dict[float, float]:
    """The scales that may suit an image of `(height, width)`, with their odds. A familiar size has one."""
    trained, by_size = config.inputs.scale, input_scale(size, config.min_size, config.max_size)
    if trained is None:
        return {by_size: 1}
    sizes = [trained, *(config.inputs.size_scales or ())]
    familiar = min(sizes) / ALIKE <= by_size <= max(sizes) * ALIKE
    if familiar and not config.inputs.fixed_scale:
        return {by_size: 1}
    if any(known / ALIKE <= by_size <= known * ALIKE for known in sizes):
        return {trained: 1}
    steps = math.ceil(abs(math.log(by_size / trained, STEP)))
    between = dict.fromkeys(np.geomspace(trained, by_size, steps + 1)[1:-1].tolist(), 1.0)
    return {trained: FAMILIAR_ODDS if familiar else PLAIN_ODDS, **between, by_size: PLAIN_ODDS}


def _confidence(view: View) -> float:
    """How decided the scores are. At a wrong scale a model still finds much, but doubts most of it.

    The number of detections says little, as pieces of objects outnumber objects. The area that they cover
    counts slightly, so that one lucky detection does not outweigh a full field.
    """
    # These take each class's confident score to 0.5, so that a low threshold is not taken for doubt.
    powers = math.log(MIN_SHOWN_SCORE) / torch.tensor(confident_scores(view.model.config)).log()
    scores, areas, seen = torch.zeros(0), torch.zeros(0), 0
    for x, y in _windows(view)[:MAX_WINDOWS]:
        found = view.detect_in(x, y)
        raised = found["scores"] ** powers[found["labels"] - 1]
        boxes = found["boxes"][raised >= DOUBTFUL_SCORE]
        scores = torch.cat([scores, raised[raised >= DOUBTFUL_SCORE]])
        areas = torch.cat([areas, (boxes[:, 2:] - boxes[:, :2]).prod(dim=1)])
        seen += (x.stop - x.start) * (y.stop - y.start)
        if (scores >= MIN_SHOWN_SCORE).sum() >= ENOUGH:
            break
    if not (scores >= MIN_SHOWN_SCORE).any():
        return 0
    decided = (scores**3).sum() / (scores.sum() + DOUBTFUL_SCORE)
    return float(decided * ((areas * scores**2).sum() / seen) ** 0.1)


def _windows(view: View) -> list[tuple[Span, Span]]:
    """Parts that cover the view, from the one with the most contrast, where objects are likeliest."""
    side = min(max(WINDOW, 1.5 * (view.model.config.inputs.longest_side or 0)), 2 * WINDOW)
    columns, rows = (
        np.linspace(0, length, max(round(length / side), 1) + 1).round().astype(int).tolist()
        for length in (view.width, view.height)
    )
    cells = 64  # a side of each part
    small = view.image.resize((cells * (len(columns) - 1), cells * (len(rows) - 1)), Image.Resampling.BOX)
    grey = np.asarray(small.convert("L"), np.float32).reshape(len(rows) - 1, cells, -1, cells)
    contrast = (np.diff(grey, axis=1) ** 2).sum(axis=(1, 3)) + (np.diff(grey, axis=3) ** 2).sum(axis=(1, 3))
    places = sorted(np.ndindex(contrast.shape), key=lambda place: -contrast[place])
    return [(Span(*columns[j : j + 2] * 2), Span(*rows[i : i + 2] * 2)) for i, j in places]
