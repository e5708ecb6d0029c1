"""Builds the emulated core. Run as a script, it builds both kinds, and needs neither torch nor roiops."""

import fcntl
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11

_HERE = Path(__file__).resolve().parent


def build(sanitized: bool) -> Path:
    """Brings the module up to date, and returns its path."""
    folder = (
        _HERE.parents[1] / "build" / ("sanitized" if sanitized else "emulated") / sys.implementation.cache_tag
    )
    folder.mkdir(parents=True, exist_ok=True)
    environment = {**os.environ, "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]}
    environment.pop("LD_PRELOAD", None)
    options = [f"-DPython_EXECUTABLE={sys.executable}", f"-Dpybind11_DIR={pybind11.get_cmake_dir()}"]
    configure = ["cmake", "-G", "Ninja", "-S", _HERE, "-B", folder, f"-DSANITIZE={sanitized}", *options]
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for command in [
            *([] if (folder / "build.ninja").exists() else [configure]),
            ["cmake", "--build", folder],
        ]:
            done = subprocess.run(command, env=environment, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(
                    f"building the emulator failed:\n{done.stdout[-6000:]}{done.stderr[-2000:]}"
                )
    return folder / f"emulated_core{sysconfig.get_config_var('EXT_SUFFIX')}"


if __name__ == "__main__":
    build(sanitized=False)
    build(sanitized=True)
