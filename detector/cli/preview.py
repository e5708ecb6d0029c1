"""`rcnn inspect --preview`: labelled images as a model with the default settings would see them."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

import torch

from detector.atomic import write_atomically
from detector.data import Dataset, Sample
from detector.data.images import drawing_bytes, is_drawing
from detector.data.labels.samples import Reading
from detector.model.config import ModelConfig
from detector.predict.draw import draw_detections
from detector.training.sizing import fit_scale, model_view

MAX_PREVIEWS = 24


def write_previews(reading: Reading, training: Dataset, folder: Path) -> list[Path]:
    """Draw some samples at the intensity and scale that `training` gives. Only drawings are replaced."""
    everything = Dataset(reading.samples)
    settings = fit_scale(training if training.has_objects else everything)
    config = ModelConfig(everything.classes, **settings)
    captions = [*config.classes, *(f"{name} (ignored)" for name in config.classes)]
    folder.mkdir(parents=True, exist_ok=True)
    written: list[Path] = []
    for sample in _chosen(reading):
        image, boxes = model_view(config, sample)
        names = zip(sample.names, sample.ignored, strict=True)
        labels = [1 + config.classes.index(name) + len(config.classes) * int(hard) for name, hard in names]
        found = {"boxes": torch.from_numpy(boxes), "labels": torch.tensor(labels)}
        paths = (folder / f"{sample.path.stem[:50]}.preview{n if n > 1 else ''}.png" for n in count(1))
        path = next(path for path in paths if path not in written and _is_ours(path))
        draw_detections(image, found, captions)
        write_atomically(path, drawing_bytes(image, ".png"))
        written.append(path)
    return written


def _is_ours(path: Path) -> bool:
    return not path.is_symlink() and (not path.exists() or is_drawing(path))


def _chosen(reading: Reading) -> list[Sample]:
    """Some whose boxes are in doubt or were corrected, one of each class, and then an even spread."""
    samples = {sample.path: sample for sample in reading.samples}
    suspects = list(dict.fromkeys([*reading.doubtful, *sorted(reading.corrected)]))
    by_class = {name: sample.path for sample in reading.samples for name in sample.names}
    paths = [
        *_spread(suspects, MAX_PREVIEWS // 3),
        *by_class.values(),
        *_spread(list(samples), MAX_PREVIEWS),
    ]
    return [samples[path] for path in dict.fromkeys(paths)][:MAX_PREVIEWS]


def _spread(paths: Sequence[Path], most: int) -> list[Path]:
    wanted = min(most, len(paths))
    return [paths[i * len(paths) // wanted] for i in range(wanted)]
