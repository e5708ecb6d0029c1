"""Writes and removes `mmcv/_ext.py`, which leads every process to our functions."""

import os
from contextlib import suppress
from importlib.machinery import all_suffixes
from importlib.util import find_spec
from pathlib import Path

NO_MMCV = "mmcv is not installed for this Python: run `pip install onedl-mmcv`, or `pip install mmcv-lite`"

# A file is ours only if it has exactly this text, and installed links import this name. Neither may change.
_TEXT = b'''\
"""Stands in for mmcv's compiled ops. `python -m roiops link-mmcv` wrote this; its --undo removes it."""

try:
    from roiops._adapters.mmcv.ext import find as __getattr__  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"mmcv's ops are linked to roiops, which cannot be imported ({error}). "
        f"Install roiops, or delete {__file__}"
    ) from error
'''


class LinkError(Exception):
    """Says why nothing was changed."""


def is_installed() -> bool:
    spec = find_spec("mmcv")
    return spec is not None and spec.origin is not None


def link() -> str:
    """Returns what was done, as a sentence."""
    folder = _folder(installed=True)
    path = folder / "_ext.py"
    for other in [folder / "_ext" / "__init__.py", *(folder / f"_ext{suffix}" for suffix in all_suffixes())]:
        if os.path.lexists(other) and not (other == path and _is_ours(path)):
            raise LinkError(
                f"mmcv has ops of its own, in {other}, so nothing was changed. roiops.patch_mmcv() works "
                "beside them, also if they no longer load. To link, install an mmcv without compiled ops"
            )
    if _is_ours(path):
        return f"Already linked: {path}"
    try:
        _create(path)
    except OSError as error:
        if not _is_ours(path):  # or another process has just written it
            raise LinkError(
                f"cannot write {path}: {error.strerror}. Run this as the owner of that folder, or call "
                "roiops.patch_mmcv() in each process"
            ) from error
    return f"Wrote {path}"


def unlink() -> str:
    """Returns what was done, as a sentence."""
    path = _folder(installed=False) / "_ext.py"
    if not os.path.lexists(path):
        return f"Not linked: there is no {path}"
    if not _is_ours(path):
        raise LinkError(f"{path} is not the file that roiops writes, so it was left alone")
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise LinkError(f"cannot remove {path}: {error.strerror}") from error
    for cached in path.parent.glob("__pycache__/_ext.*.pyc"):
        with suppress(OSError):  # Python ignores it without its source
            cached.unlink()
    return f"Removed {path}"


def _folder(installed: bool) -> Path:
    """mmcv's, found without importing it. Uninstalling it leaves a folder that holds only the link."""
    spec = find_spec("mmcv")
    if spec is None or not spec.submodule_search_locations or (installed and spec.origin is None):
        raise LinkError(NO_MMCV)
    folders = [Path(folder) for folder in spec.submodule_search_locations]
    return next((folder for folder in folders if _is_ours(folder / "_ext.py")), folders[0])


def _is_ours(path: Path) -> bool:
    try:
        return path.read_bytes() == _TEXT
    except OSError:
        return False


def _create(path: Path) -> None:
    """The file appears whole or not at all. Unlike a rename, a hard link never takes another's place."""
    draft = path.with_name(f"_ext.{os.urandom(8).hex()}.tmp")
    try:
        draft.write_bytes(_TEXT)
        try:
            os.link(draft, path)
        except OSError:
            if os.path.lexists(path):
                raise
            draft.rename(path)  # the file system has no hard links
    finally:
        with suppress(OSError):
            draft.unlink()
