"""Which images are trained on and which are held out."""

from collections.abc import Callable, Sequence
from pathlib import Path

from detector.data.labels.split_names import STANDARD, split_named
from detector.data.splits.automatic import split_automatically
from detector.data.types import Entry, Source
from detector.errors import DetectorError
from detector.text import counted

ALL = "all"
HELD_OUT = ("test", "holdout", "val", "unlisted")  # the splits to score on, best first


class Splits:
    """The splits that a source gives, and the automatic ones that it lacks, which `notes` announces."""

    def __init__(self, source: Source, divide_val: bool = True) -> None:
        self.given = given = source.splits
        self.everything = source.entries()
        self.notes: list[str] = []
        placed = {entry.path for name in STANDARD for entry in given.get(name, [])}
        rest = [entry for entry in self.everything if entry.path not in placed]
        self._automatic = not placed
        self.divided: Sequence[Entry] = ()  # the images of an automatic split
        self.alike: dict[str, str] = {}  # a warning for an automatic split that is not really held out
        if not placed:
            self._divide(rest, "val", "no split is given")
        elif rest:
            lead = "the split 'unlisted' has" if self.training else "no train split is given, so it is the"
            self.notes.append(f"{lead} {counted(len(rest), 'image')} in no other")
            given["unlisted" if self.training else "train"] = rest
        elif not self.training and "val" in given and divide_val:
            self._divide(given["val"], "holdout", "there is a val split but no train split")

    @property
    def training(self) -> str | None:
        """The split that is trained on by default."""
        return next((name for name in ("train", "trainval") if name in self.given), None)

    def resolve(self, name: str) -> str:
        """The split that a user means by `name`. An automatic `val` stands for `test` too."""
        standard = "val" if self._automatic and split_named(name) == "test" else split_named(name)
        names = [*sorted(self.given), ALL]
        if found := next((one for one in (name, standard) if one in names), None):
            return found
        raise DetectorError(f"there is no split {name!r}; the splits are {', '.join(names)}")

    def entries(self, name: str) -> list[Entry]:
        """The images of a split."""
        return self.given.get(name, self.everything)

    def unseen(self, name: str, training: str | None) -> list[Entry]:
        """The images of a split that are not in the split `training`."""
        seen = {entry.path for entry in self.entries(training)} if training else set()
        return [entry for entry in self.entries(name) if entry.path not in seen]

    def best_held_out(self, trained_on: Callable[[Path], bool] | None = None) -> str:
        """The split to score on: one with no training image, if there is any.

        `trained_on` tells which images those are. Without it, they are the default training split's.
        """
        default = {entry.path for entry in self.entries(self.training)} if self.training else set()
        seen = trained_on or default.__contains__
        names = [name for name in HELD_OUT if name in self.given]
        apart = (name for name in names if not any(seen(entry.path) for entry in self.given[name]))
        return next(apart, names[0] if names else self.training or ALL)

    def overlap_notes(self, name: str, seen: int) -> list[str]:
        """A warning if a split is not held out. `seen` of its images are training images or their copies."""
        if not seen:
            return [self.alike[name]] if name in self.alike else []
        share = f"{seen} of its {counted(len(self.entries(name)), 'image')}"
        return [f"'{name}' is not held out: a model that is trained on {share} scores too well on it"]

    def _divide(self, entries: Sequence[Entry], held_out: str, reason: str) -> None:
        split, self.divided = split_automatically(entries), entries
        self.given["train"] = [entry for i, entry in enumerate(entries) if i not in split.held]
        if split.held:
            self.given[held_out] = [entries[i] for i in sorted(split.held)]
        together = f"; {split.duplicates} near-duplicates stay together" if split.duplicates else ""
        self.notes.append(
            f"{reason}, so a repeatable split was made from the images' names: "
            f"{len(entries) - len(split.held)} in 'train' and {len(split.held)} in '{held_out}'{together}"
        )
        if split.leaks:
            self.alike[held_out] = (
                f"'{held_out}' is not held out: the images are near-duplicates, as one video's frames are, "
                "so a model scores too well on it; label images of other scenes"
            )
