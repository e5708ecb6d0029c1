"""The splits that the names of files and folders stand for."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from detector.data.images.walk import with_suffix
from detector.data.labels.reading import MAX_LIST_BYTES, Encoding, read_lines

STANDARD = ("train", "trainval", "val", "test")
_WORD = (
    r"(?:(?P<trainval>train[-_]?val)|(?P<train>train(?:ing)?)"
    r"|(?P<val>val(?:id(?:ation)?)?)|(?P<test>test(?:ing)?))"
)
_WITHIN = re.compile(rf"(?<![a-z]){_WORD}(?![a-z])")
_FILLER = r"(?:images?|imgs?|labels?|annotations?|xmls?|data|set|obj|coco|voc|[-_ \d])*"
_WHOLE = re.compile(_FILLER + _WORD + _FILLER)


def split_named(name: str) -> str | None:
    """The split of a name that says nothing else, as `valid` and `train2017` do and `test_tubes` does not."""
    match = _WHOLE.fullmatch(name.lower())
    return match.lastgroup if match else None


def _split_mentioned(name: str) -> str | None:
    """The split that is the last such word in a name, as in `instances_val2017`."""
    matches = list(_WITHIN.finditer(name.lower()))
    return matches[-1].lastgroup if matches else None


def split_of_folder(folder: Path, root: Path) -> str | None:
    """The split of the innermost folder below `root` that is named for one."""
    return next(filter(None, map(split_named, reversed(folder.relative_to(root).parts))), None)


def splits_of_files(paths: Sequence[Path], root: Path) -> dict[Path, str | None]:
    """A file's folder gives its split, unless the files in that folder are named for several."""
    by_name = {path: _split_mentioned(path.stem) for path in paths}
    by_folder = {path: split_of_folder(path.parent, root) for path in paths}
    counts = Counter(folder for folder, split in {(p.parent, s) for p, s in by_name.items()} if split)
    return {p: (counts[p.parent] > 1 and by_name[p]) or by_folder[p] or by_name[p] for p in paths}


def read_lists(files: Sequence[Path], root: Path, encoding: Encoding) -> list[tuple[str, Path, list[str]]]:
    """The split, file and lines of each image list: VOC's `ImageSets`, and such as `train.txt` in `root`."""
    lists = {}
    for path in with_suffix(files, ".txt"):
        folders = [part.lower() for part in path.parent.parts[-2:]]
        in_sets = folders == ["imagesets", "main"] or folders[-1:] == ["imagesets"]
        if in_sets or (path.parent == root and re.fullmatch(_WORD, path.stem.lower())):
            lines = list(filter(None, read_lines(path, encoding, MAX_LIST_BYTES)))
            # VOC has a list for each class too, such as cat_train.txt, with 1, 0 or -1 after each name.
            per_class = "_" in path.stem and all(re.search(r"\s(-?1|0)$", line) for line in lines)
            if not per_class:
                lists[path] = lines
    taken = {split_named(path.stem) for path in lists}
    result = []
    for path, lines in lists.items():
        mentioned = _split_mentioned(path.stem)
        split = split_named(path.stem) or (mentioned if mentioned and mentioned not in taken else path.stem)
        result.append((split, path, lines))
    return result
