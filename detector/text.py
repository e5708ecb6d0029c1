"""Users' text, such as class and file names, on its way in and out."""

import re
import unicodedata
from collections.abc import Sequence

# Control characters, line and direction marks, and the stand-ins for bytes that are not UTF-8.
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def clean(text: str | None) -> str:
    """Text without stray spaces, and with accents in one form: macOS stores file names in another."""
    return unicodedata.normalize("NFC", text or "").strip()


def fold(text: str) -> str:
    """The same for every spelling of a file name that some file system takes as one."""
    return clean(text).casefold()


def printable(text: str) -> str:
    """One line that a terminal shows and does not obey."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def printable_lines(text: str) -> str:
    """`printable`, keeping the line breaks."""
    return "\n".join(map(printable, text.split("\n")))


def counted(count: int, noun: str) -> str:
    """Such as "1 box" or "2 boxes"."""
    return f"{count} {noun}{'' if count == 1 else 'es' if noun.endswith('x') else 's'}"


def some(items: Sequence[object], most: int = 3) -> str:
    """Such as "a, b, c and 4 others"."""
    named = ", ".join(map(str, items[:most]))
    return f"{named} and {counted(len(items) - most, 'other')}" if len(items) > most else named


def table(rows: list[list[str]]) -> str:
    """Rows as lines, with the first column to the left and the others to the right. Cells stay text."""
    from tabulate import tabulate  # not at the top: `rcnn --help` does without it

    cells = [[printable(cell) for cell in row] for row in rows]
    return tabulate(cells, tablefmt="plain", disable_numparse=True, stralign="right", colalign=["left"])
