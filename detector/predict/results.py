"""The work of `rcnn detect`: each image with its boxes drawn, the detections as JSON, and their counts."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock
from PIL import Image
from tqdm import tqdm

from detector import selective_search
from detector.atomic import write_atomically
from detector.data.images import drawing_bytes, pages, read_pixels
from detector.data.images.intensity import to_8_bits
from detector.data.labels.formats.coco import CocoFile
from detector.errors import DetectorError
from detector.model.rcnn import RCNN, Detections
from detector.predict.counting import chosen, reported
from detector.predict.draw import draw_detections
from detector.predict.folder import LOCK_NAME, ResultsFolder
from detector.predict.inference import Scale, examine
from detector.predict.lists import Result
from detector.predict.result_ids import give_ids


@dataclass
class Report:
    """What one run did."""

    scales: list[float] = field(default_factory=list)  # of each image that was drawn
    failures: list[str] = field(default_factory=list)  # a message for each that could not be done
    listed: int = 0  # the images in the folder's lists, with those of earlier runs

    @contextmanager
    def noting_failure(self, file: str | Path) -> Iterator[None]:
        """Whatever goes wrong with one file, the others are still done."""
        try:
            yield
        except DetectorError as error:
            self.failures.append(str(error))
        except Exception as error:  # encoders, the file system and a lack of memory share no base class
            self.failures.append(f"{file}: {str(error) or type(error).__name__}")


def write_report(
    model: RCNN,
    paths: Sequence[Path],
    out: Path,
    min_scores: Sequence[float],
    scale: Scale,
    coco: CocoFile | None,
) -> Report:
    """Add to `out` the objects that reach their class's score, in every page of each image."""
    report, config = Report(), model.config
    work: list[tuple[Path, int, int | None]] = []
    for path in paths:
        with report.noting_failure(path):
            indices = pages(path)
            work += [(path, index, n if len(indices) > 1 else None) for n, index in enumerate(indices, 1)]
    out.mkdir(parents=True, exist_ok=True)
    if not work:
        return report

    def read(path: Path, index: int) -> Image.Image:
        return to_8_bits(read_pixels(path, index)[0], config.inputs, warn=True)

    def write(result: Result, image: Image.Image, found: Detections, used: float) -> None:
        with report.noting_failure(f"{result.file}: cannot write its drawing"):
            draw_detections(image, found, config.classes)
            write_atomically(out / result.drawing, drawing_bytes(image, Path(result.drawing).suffix))
            result.record(found, categories)
            folder.results[result.drawing] = result
            report.scales.append(used)

    # While the model runs, a second thread writes the last image and reads the next. No signal interrupts it.
    with FileLock(out / LOCK_NAME), ThreadPoolExecutor(1) as files:
        folder = ResultsFolder(out)
        results = [
            Result(str(path), folder.places(path), page, classes=list(config.classes))
            for path, _, page in work
        ]
        categories = give_ids(results, folder.name_drawings(results), config, coco)
        folder.tidy()
        if not config.has_rpn:
            selective_search.search_all([path for path, _, page in work if page is None], config.inputs)
        reads = (files.submit(read, path, index) for path, index, _ in work)
        ahead = next(reads)
        try:
            for result in tqdm(results, desc="detecting", unit="image", disable=None):
                image, ahead = ahead, next(reads, ahead)
                with report.noting_failure(result.file):
                    found, used = examine(model, image.result(), scale, min_scores)
                    found = chosen(found, reported(found, min_scores, config.cross_class_nms))
                    files.submit(write, result, image.result(), found, used)
        finally:
            # Also after Ctrl-C, so that the drawings never stand without their lists.
            files.submit(lambda: folder.save() if report.scales else None).result()
    report.listed = len(folder.results)
    return report
