"""What each `rcnn` command does: one module each, with `run(args)`.

Results go to stdout; progress and notes go to stderr.
"""

import sys

from detector.data import Dataset


def say(text: str) -> None:
    """Tell the user something that is not a result."""
    print(text, file=sys.stderr)


def say_notes(dataset: Dataset) -> None:
    """Tell the user what was skipped or changed while reading a split."""
    for note in dataset.notes:
        say(note)
