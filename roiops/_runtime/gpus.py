"""Why our kernels cannot run on a GPU, and what the user can do about it."""

from typing import Protocol

import torch

# These values of cudaError_t last as long as the process does.
_OLD_DRIVER = (35, 36)  # InsufficientDriver, CallRequiresNewerDriver
_NEWER_PTX = 222  # UnsupportedPtxVersion
# InvalidDeviceFunction, InvalidKernelImage, NoKernelImageForDevice, InvalidPtx, JitCompilerNotFound and
# JitCompilationDisabled
_NO_CODE = (98, 200, 209, 218, 221, 223)


class Build(Protocol):
    """The `cuda` submodule of the compiled core."""

    version: str
    architectures: str

    def probe(self) -> tuple[int, str, int]: ...


def architectures(cuda: Build) -> str:
    """What the kernels were compiled for. CMake's `90` is machine code and PTX, and `90-real` has no PTX."""
    forms = {"": "sm_{}+PTX", "real": "sm_{}", "virtual": "compute_{}"}
    entries = (entry.partition("-") for entry in cuda.architectures.split())
    return ", ".join(forms[kind].format(number) for number, _, kind in entries)


def diagnose(cuda: Build | None, index: int) -> str | None:
    """The cause and the remedy, an empty text if the kernels can run, or None if it is too early to tell.

    The text does not number the GPU, so that several of one model have the same problem.
    """
    if torch.version.hip:
        return "roiops has no kernels for AMD GPUs. Its ops take tensors on the CPU."
    if cuda is None:
        return f"roiops was built for the CPU alone. Install a wheel with CUDA kernels, or {_rebuild()}"
    # A real CUDA tensor has initialised CUDA. A fake one need not have, and its GPU need not exist. In a
    # forked process torch counts as not initialised, and the driver must not be called.
    if not torch.cuda.is_initialized() or index >= torch.cuda.device_count():
        return None
    with torch.cuda.device(index):
        error, description, driver = cuda.probe()
    if not error:
        return ""
    gpu = torch.cuda.get_device_properties(index)
    capability = f"{gpu.major}.{gpu.minor}"
    rebuild = _rebuild(f"TORCH_CUDA_ARCH_LIST={capability} ")
    supported = f"supports CUDA up to {driver // 1000}.{driver % 1000 // 10}" if driver else "was not found"
    old = f"roiops was built with CUDA {cuda.version}, but the NVIDIA driver {supported}"
    lacking = f"{gpu.name} (compute capability {capability}), only for {architectures(cuda)}"
    if error in _OLD_DRIVER:
        return f"{old}. Update the driver, or {rebuild}"
    if error == _NEWER_PTX:
        return (
            f"{old} and cannot compile its PTX. There is no machine code for {lacking}. "
            f"Update the driver, or {rebuild}"
        )
    if error in _NO_CODE:
        return f"roiops has no kernels for {lacking}: {description}. To get them, {rebuild}"
    return None  # a lack of memory, say, which may pass and which a launch reports in its own words


def _rebuild(settings: str = "") -> str:
    """torch runs on this GPU and driver, so its own version of CUDA is one that is known to suit both."""
    return (
        f"put nvcc {torch.version.cuda or 'from the CUDA toolkit'} on PATH and run `ROIOPS_CUDA=1 {settings}"
        "pip install --force-reinstall --no-deps --no-cache-dir .` in a checkout of roiops. "
        "See its docs/install.md."
    )
