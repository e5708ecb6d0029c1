"""How to install the libraries of one of the package's extras."""

import shlex


def install_command(extra: str) -> str:
    """roiops is on no index, so this names the libraries, and works however roiops was installed."""
    from importlib import metadata  # here, because `rcnn --help` would wait for it

    try:
        declared = metadata.requires("roiops") or []
    except metadata.PackageNotFoundError:  # a checkout that was built in place
        declared = []
    pairs = (each.partition(";") for each in declared)
    names = [name.strip() for name, _, marker in pairs if f'extra == "{extra}"' in marker]
    libraries = [name for name in names if not name.startswith("roiops[")]
    return shlex.join(["pip", "install", *(libraries or [f".[{extra}]"])])
