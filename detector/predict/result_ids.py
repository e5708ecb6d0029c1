"""The image and category ids of COCO's result format."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count
from pathlib import Path

from detector.data.labels.formats.coco import CocoFile
from detector.data.labels.pairing import best_matches, key
from detector.errors import DetectorError
from detector.model.config import ModelConfig
from detector.predict.lists import Result
from detector.text import counted, fold


def give_ids(
    results: Sequence[Result], earlier: Sequence[Result], config: ModelConfig, coco: CocoFile | None
) -> list[int]:
    """Give each result an image id that no `earlier` one has, and return the ids of the model's classes.

    A class keeps the id that it has in the earlier results, unless the COCO file says otherwise.
    """
    records = [record for result in earlier for record in result.records]
    kept = {record["category"]: record["category_id"] for record in records}
    own = dict(zip(config.classes, config.category_ids or count(1), strict=False))
    if coco is None:
        _number(results, earlier)
        ids = _joined(kept, own)
    else:
        _look_up(results, earlier, coco)
        ids = dict(coco.category_ids) or own
        free = max(ids.values()) + 1
        ids = _joined(ids | {name: ids.get(name, free + i) for i, name in enumerate(config.classes)}, kept)
        for record in records:
            record["category_id"] = ids[record["category"]]
    return [ids[name] for name in config.classes]


def _joined(first: Mapping[str, int], second: Mapping[str, int]) -> dict[str, int]:
    """The first ids, and the second where the name is new. An id that is taken gives way to an unused one."""
    unused = count(max([*first.values(), *second.values()]) + 1)
    new = {name: number for name, number in second.items() if name not in first}
    return {**first, **{name: next(unused) if n in first.values() else n for name, n in new.items()}}


def _number(results: Sequence[Result], earlier: Sequence[Result]) -> None:
    """New images are numbered on from the last, unless their names are unused numbers, as COCO's are."""
    used = {result.image_id for result in (*results, *earlier)}
    new = [result for result in results if result.image_id is None]
    stems = [Path(result.file).stem for result in new]
    named = [int(stem) for stem in stems if stem.isdecimal() and len(stem) < 16]
    following = count(max((n for n in used if isinstance(n, int)), default=0) + 1)
    for result, number in zip(new, named if len(set(named) - used) == len(new) else following, strict=False):
        result.image_id = number


def name_index(paths: Iterable[Path]) -> Callable[[Path], list[Path]]:
    """A function from an image's path, as someone else wrote it, to those of `paths` that it may mean."""

    def endings(path: Path) -> list[tuple[str, ...]]:
        """The name with all its folders, then with ever fewer. These tell many namesakes apart at once."""
        parts = key(path), *map(fold, reversed(path.parent.parts))
        return [parts[:length] for length in range(len(parts), 0, -1)]

    index = defaultdict(list)
    for path in paths:
        for ending in endings(path):
            index[ending].append(path)
    return lambda name: best_matches(name, next((index[end] for end in endings(name) if end in index), []))


def _look_up(results: Sequence[Result], earlier: Sequence[Result], coco: CocoFile) -> None:
    named = name_index(coco.images)
    owners = {str(result.image_id): result for result in earlier}
    faults = []
    for result in results:
        path = Path(result.file)
        names = named(path.absolute())
        if len(names) != 1:
            faults.append(f"{path}: {'could be ' + ' or '.join(map(str, names)) if names else 'not listed'}")
            continue
        result.image_id = coco.images[names[0]][0]["id"]
        if (owner := owners.setdefault(str(result.image_id), result)) is not result:
            faults.append(f"{path}: would share id {result.image_id} with {owner.file} ({owner.drawing})")
    if faults:
        raise DetectorError(
            "\n  ".join([f"{coco.path} has no id for {counted(len(faults), 'image')}:", *faults[:20]])
        )
