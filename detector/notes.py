"""Progress and notes, which go to stderr. Results go to stdout."""

import os
import sys

from tqdm import tqdm

from detector.data import Dataset
from detector.text import printable, printable_lines

MAX_NOTES = 20


def say(text: str) -> None:
    """Tell the user something that is not a result. Of `torchrun`'s processes, only the first does."""
    if os.environ.get("RANK", "0") == "0" or os.environ.get("WORLD_SIZE", "1") == "1":
        tqdm.write(printable_lines(text), sys.stderr)  # above any progress bar


def say_notes(*datasets: Dataset | None) -> None:
    """Tell the user how each split was chosen, and what was skipped or changed while reading it."""
    for dataset in filter(None, datasets):
        for note in dataset.notes[:MAX_NOTES]:
            say(printable(note))
        if len(dataset.notes) > MAX_NOTES:
            say(f"and {len(dataset.notes) - MAX_NOTES} more, which `rcnn inspect` lists")
