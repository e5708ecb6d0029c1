"""Says what was built, and checks each op on each device against its reference."""

import torch

from roiops import __version__, reference
from roiops._runtime import native
from roiops._runtime.transforms import each_tensor
from roiops._samples import results, samples


def _failures(device: str) -> dict[str, str]:
    """What went wrong with each op: an empty text if nothing did."""
    failures = {}
    # Enough for the kernels that large calls take.
    for name, (op, calls) in samples(count=1200, channels=72).items():
        if isinstance(op, torch.nn.Module):
            continue
        failures[name] = ""
        try:
            for arguments in calls:
                found = results(op, each_tensor(lambda tensor: tensor.to(device), arguments))
                for ours, plain in zip(found, results(getattr(reference, name), arguments), strict=True):
                    slack = 2e-3 if plain.itemsize == 2 else 1e-4
                    torch.testing.assert_close(ours.cpu(), plain, rtol=slack, atol=slack)
        except (AssertionError, RuntimeError, ValueError) as error:
            failures[name] = " ".join(str(error).split()) or repr(error)
    return failures


def _architecture(entry: str) -> str:
    number, _, real = entry.partition("-")
    return f"sm_{number}" if real else f"sm_{number}+PTX"


def check() -> int:
    """Prints the report, and returns the exit status."""
    cpu, cuda = native.core.cpu, native.core.cuda
    print(f"roiops {__version__} on torch {torch.__version__}")
    available = ", ".join(cpu.instruction_sets())
    print(f"CPU: {cpu.instruction_set()} in use, of {available}; {torch.get_num_threads()} threads")
    if cuda is None:
        print("CUDA: not built")
    else:
        architectures = ", ".join(map(_architecture, cuda.architectures.split()))
        print(f"CUDA: built with nvcc {cuda.version} for {architectures}")
    gpus = range(torch.cuda.device_count())
    print(f"GPUs: {', '.join(torch.cuda.get_device_name(index) for index in gpus) or 'none'}")
    if gpus and cuda is None:
        print("The GPUs are not checked. To use them, reinstall with nvcc on PATH and ROIOPS_CUDA=1.")
    failed = False
    for device in ["cpu", *(f"cuda:{index}" for index in gpus if cuda is not None)]:
        for name, failure in _failures(device).items():
            print(f"{device:8}{name:27}{f'FAILED: {failure}' if failure else 'ok'}")
            failed |= bool(failure)
    return int(failed)
