"""Which files a command may replace: a model with `--overwrite`, and others only if they bear its mark."""

import os
import tempfile
from pathlib import Path

from detector.atomic import write_atomically
from detector.errors import DetectorError
from detector.model.file import model_path
from detector.training.run_folder import CHECKPOINT_NAME

REACH = 1024  # a mark counts within this many bytes of either end, so not in a document that embeds the file


def check_free(path: Path, overwrite: bool, resumable: bool = False) -> None:
    """Raise if the file exists and the user has not asked to replace it."""
    if path.exists() and not overwrite:
        resume = ", or --resume to go on with that run" if resumable else ""
        raise DetectorError(f"{path}: already exists; choose another --out, or pass --overwrite{resume}")


def check_not_input(path: Path, model: Path, purpose: str) -> None:
    """Raise if writing the file would replace the model that the command starts from."""
    if path.exists() and model.exists() and path.samefile(model):
        raise DetectorError(
            f"{model}: is the model to {purpose}, and would be replaced; choose another --out"
        )


def model_output(out: Path, overwrite: bool) -> Path:
    """The model file that `--out` names, once it is clear that writing it loses nothing unasked."""
    out = model_path(out)
    if out.name == CHECKPOINT_NAME:
        raise DetectorError(f"{out}: a run could not resume from a model in its place; choose another --out")
    check_free(out, overwrite)
    out.parent.mkdir(parents=True, exist_ok=True)
    return out


class Output:
    """A path given to an option. It is checked at once, so that a command fails before its work."""

    def __init__(self, path: Path, command: str, option: str) -> None:
        self.path, self.option = path, option
        self.mark = f"written by rcnn {command} {option}."  # for the content to hold
        self._check()
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()

    def write(self, content: bytes) -> None:
        """Write the file, unless another has appeared there meanwhile."""
        self._check()
        write_atomically(self.path, content)

    def _check(self) -> None:
        if os.path.lexists(self.path) and not (self.path.is_file() and self._is_ours_or_empty()):
            raise DetectorError(
                f"{self.path}: {self.option} would overwrite this, and did not write it; "
                "choose another name, or delete it first"
            )

    def _is_ours_or_empty(self) -> bool:
        with self.path.open("rb") as file:
            start = file.read(REACH)
            file.seek(max(self.path.stat().st_size - REACH, 0))
            return not start or self.mark.encode() in start + file.read()
