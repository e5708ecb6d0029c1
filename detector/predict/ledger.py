"""The digests of the files that we wrote into a results folder, and that carry no mark of their own."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from detector.atomic import write_atomically


class Ledger:
    """A folder's digests, from the oldest."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / ".rcnn-outputs"
        lines = self.path.read_text("ascii", "replace").split() if self.path.is_file() else []
        self.digests = [line[-64:] for line in lines]  # the piece of a line that was cut off may precede one
        self._known = set(self.digests)

    def lists(self, path: Path) -> bool:
        """Whether a file is as an earlier run wrote it."""
        return bool(self._known) and path.is_file() and digest(path.read_bytes()) in self._known

    def add(self, contents: Iterable[bytes]) -> None:
        """Record files that are about to be written."""
        self.digests += map(digest, contents)
        write_atomically(self.path, "".join(f"{line}\n" for line in self.digests).encode())


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
