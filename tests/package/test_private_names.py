"""What roiops takes from torch that torch does not promise."""

import re
import subprocess
import sys
from pathlib import Path

import roiops

PRIVATE = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch(\.\w+)* import .*\b_[a-zA-Z]")


def test_they_live_in_one_module():
    files = Path(roiops.__file__).parent.rglob("*.py")
    assert [file.name for file in files if PRIVATE.search(file.read_text())] == ["torch_private.py"]


def test_without_them_the_ops_still_run_and_train():
    script = """
import torch, torch._functorch.utils, torch._subclasses.functional_tensor, torch._dynamo
lost = [
    (torch._C._dynamo.eval_frame, "_FrameAction"),
    (torch._C, "_dispatch_tls_local_include_set"),
    (torch._C, "_AutoDispatchBelowAutograd"),
    (torch._C, "_are_functorch_transforms_active"),
    (torch._subclasses.functional_tensor, "FunctionalTensorMode"),
    (torch.autograd.function, "_SingleLevelFunction"),
    (torch._functorch.utils, "enable_single_level_autograd_function"),
]
values = [vars(owner).pop(name) for owner, name in lost]
import roiops
for (owner, name), value in zip(lost, values):  # torch itself needs them
    setattr(owner, name, value)
x = torch.ones(1, 1, 4, 4, requires_grad=True)
roiops.roi_pool(x, [torch.tensor([[0, 0, 3, 3]])], 2).sum().backward()
assert x.grad.sum() == 4
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
