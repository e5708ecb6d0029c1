"""The work of `rcnn detect`: each image with its boxes drawn, the detections as JSON, and their counts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from detector.atomic import remove_partial_files, write_atomically
from detector.data.images import SUFFIXES, drawing_bytes, pages, read_pixels
from detector.data.images.intensity import to_8_bits
from detector.errors import DetectorError
from detector.model.config import MIN_SHOWN_SCORE
from detector.model.rcnn import RCNN, Detections
from detector.predict.counts import counts_csv
from detector.predict.crowds import confident
from detector.predict.draw import draw_detections
from detector.predict.folder import LOCK_NAME, Record, Result, ResultsFolder
from detector.predict.inference import Scale, examine
from detector.predict.result_ids import give_ids
from detector.proposals import search_ahead
from detector.text import fold


@dataclass
class Report:
    """What one run did."""

    scales: list[float] = field(default_factory=list)  # of each image that was drawn
    failures: list[str] = field(default_factory=list)  # a message for each that could not be read
    listed: int = 0  # the images in the folder's lists, with those of earlier runs


def write_report(
    model: RCNN,
    paths: Sequence[Path],
    out: Path,
    min_score: float = MIN_SHOWN_SCORE,
    scale: Scale = None,
    coco: Path | None = None,
) -> Report:
    """Detect in every page of each image, and add what scores `min_score` or more to the results in `out`."""
    report, config = Report(), model.config
    work: list[tuple[Path, int, int | None]] = []
    for path in paths:
        try:
            indices = pages(path)
        except DetectorError as error:
            report.failures.append(str(error))
        else:
            work += [(path, index, n if len(indices) > 1 else None) for n, index in enumerate(indices, 1)]
    out.mkdir(parents=True, exist_ok=True)
    if not work:
        return report
    with FileLock(out / LOCK_NAME):
        folder = ResultsFolder(out)
        results = [
            Result(str(path), folder.places(path), page, classes=list(config.classes))
            for path, _, page in work
        ]
        replaced = _name_drawings(results, folder)
        others = [result for name, result in folder.results.items() if name not in replaced]
        categories = give_ids(results, others, config, coco)
        remove_partial_files(out)
        folder.mark_drawings()
        if not config.has_rpn:
            search_ahead([path for path, _, page in work if page is None], config.inputs)
        try:
            progress = tqdm(work, desc="detecting", unit="image", disable=None)
            for (path, index, _), result in zip(progress, results, strict=True):
                try:
                    image = to_8_bits(read_pixels(path, index)[0], config.inputs, warn=True)
                    found, used = examine(model, image, scale, min_score)
                except DetectorError as error:
                    report.failures.append(str(error))
                    continue
                found = confident(found, min_score)
                image = draw_detections(image, found, config.classes)
                write_atomically(out / result.drawing, drawing_bytes(image, Path(result.drawing).suffix))
                del image  # before the next is decoded
                result.records = _records(found, result, categories)
                folder.results[result.drawing] = result
                report.scales.append(used)
        finally:
            # Also after Ctrl-C, so that the drawings never stand without their lists.
            if report.scales:
                folder.save(counts_csv(list(folder.results.values())))
    report.listed = len(folder.results)
    return report


def output_names(paths: Sequence[Path], used: Iterable[str] = ()) -> list[str]:
    """Each image's own name, numbered where it repeats. Case is ignored, as some file systems ignore it."""
    own = [Path(path.name if path.suffix.lower() in SUFFIXES else f"{path.name}.png") for path in paths]
    used, reserved = set(map(fold, used)), {fold(name.name) for name in own}
    names = []
    for path in own:
        name = path.name
        if fold(name) in used:
            numbered = (f"{path.stem}-{number}{path.suffix}" for number in count(2))
            name = next(name for name in numbered if fold(name) not in used and fold(name) not in reserved)
        used.add(fold(name))
        names.append(name)
    return names


def _name_drawings(results: Sequence[Result], folder: ResultsFolder) -> set[str]:
    """Give an image that the folder knows its earlier drawing and id, and each other a new name.

    Returns the earlier drawings that will be replaced. Raises if any other file is in the way.
    """
    # Release 0.1 left a path from wherever it was run, or only the drawing's name.
    earlier = folder.results.values()
    known = {(place, old.page): old for old in earlier for place in old.places or [f"as {old.file}"]}
    replaced: set[str] = set()
    for result in results:
        places = [*result.places, f"as {result.file}", f"as {Path(result.file).name}"]
        old = next((known[place, result.page] for place in places if (place, result.page) in known), None)
        if old and old.drawing not in replaced:
            result.drawing, result.image_id = old.drawing, old.image_id
            replaced.add(old.drawing)
    new = [result for result in results if not result.drawing]
    wanted = [Path(f"{Path(r.file).stem}-page{r.page}.png" if r.page else r.file) for r in new]
    for result, name in zip(new, output_names(wanted, folder.results), strict=True):
        result.drawing = name
    for result in results:
        folder.check_free(result.drawing)
    return replaced


def _records(found: Detections, result: Result, categories: Sequence[int]) -> list[Record]:
    """Detections in COCO's result format, with the class name, the input file and its drawing added."""
    rows = zip(found["boxes"].tolist(), found["labels"].tolist(), found["scores"].tolist(), strict=True)
    return [
        {
            "image_id": result.image_id,
            "category_id": categories[label - 1],
            "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
            "score": round(score, 5),
            "category": result.classes[label - 1],
            "file": result.file,
            "drawing": result.drawing,
        }
        | ({"page": result.page} if result.page else {})
        for (x1, y1, x2, y2), label, score in rows
    ]
