"""Says what was built, and checks each op on each device against its reference."""

import torch

from roiops import __version__, reference
from roiops._runtime import gpus, native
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


def check() -> int:
    """Prints the report, and returns the exit status."""
    cpu, cuda = native.core.cpu, native.core.cuda
    print(f"roiops {__version__} on torch {torch.__version__}")
    available = ", ".join(cpu.instruction_sets())
    print(f"CPU: {cpu.instruction_set()} in use, of {available}; {torch.get_num_threads()} threads")
    if cuda is None:
        print("CUDA: not built")
    else:
        print(f"CUDA: built with nvcc {cuda.version} for {gpus.architectures(cuda)}")
    # Where torch's own CUDA is too new for the driver, it counts GPUs that it cannot use.
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    names = [torch.cuda.get_device_name(index) for index in range(count)]  # this initialises CUDA
    print(f"GPUs: {', '.join(names) or 'none'}")
    problems = {f"cuda:{index}": native.gpu_problem(index) for index in range(count)}
    failed = False
    for device in ["cpu", *(device for device, problem in problems.items() if not problem)]:
        for name, failure in _failures(device).items():
            print(f"{device:8}{name:27}{f'FAILED: {failure}' if failure else 'ok'}")
            failed |= bool(failure)
    for device, problem in problems.items():
        if problem:
            print(f"{device:8}CANNOT BE USED: {problem}")
            failed |= cuda is not None and not torch.version.hip  # otherwise no kernels were meant for it
    return int(failed)
