"""`python -m roiops run`. Most of these scripts never import torch, so they take no time."""

import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import roiops

ROOT = str(Path(roiops.__file__).parents[1])
RUN = ["-m", "roiops", "run"]
OBSERVER = """
import pickle, sys, __main__
class Mine: pass
print(sys.argv, sys.path, sys.flags, sys.warnoptions, sys._xoptions, input(), "torch" in sys.modules)
print(__name__, globals().get("__file__"), __spec__ and __spec__.name, sorted(vars(__main__)))
print(pickle.dumps(Mine))
print(getattr(sys.modules.get("sitecustomize"), "MARK", None), flush=True)
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments, path=(ROOT,), cwd=tmp_path):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(path), "TMPDIR": str(tmp_path)}
        options = {"cwd": cwd, "env": environment, "input": "typed\n", "text": True}
        done = subprocess.run([sys.executable, *arguments], capture_output=True, **options)
        return done.returncode, done.stdout, done.stderr

    return run


@pytest.mark.parametrize(
    ("flags", "command", "ending", "status"),
    [
        ([], ["mine/job.py", "--report", "-m", "", "a b", "-h"], "", 0),
        (["-O", "-W", "error", "-X", "utf8"], ["-m", "mine.job", "run"], "sys.exit(7)", 7),
        ([], ["mine/job.py"], "1 / 0", 1),
        ([], ["mine/job.py"], "def (", 1),
        ([], ["mine/job.py"], "raise KeyboardInterrupt", -signal.SIGINT),
        ([], ["mine/job.py"], "import signal; signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
        ([], ["missing.py"], "", 2),
    ],
)
def test_a_script_behaves_as_it_does_without(python, tmp_path, flags, command, ending, status):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/job.py").write_text(OBSERVER + ending)
    plain = python(*flags, *command)
    assert plain[0] == status
    assert python(*flags, *RUN, *command) == plain


@pytest.mark.parametrize("spelling", [["-Bm", "roiops"], ["-Bmroiops"], ["-B", "-mroiops"]])
def test_flags_may_be_joined_and_a_users_sitecustomize_runs(python, tmp_path, spelling):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'mine'")
    path = (ROOT, str(tmp_path))
    plain = python("-B", "-c", OBSERVER, path=path)
    assert plain[1].endswith("mine\n")
    assert python(*spelling, "run", "-c", OBSERVER, path=path) == plain


def test_the_launcher_does_not_import_torch(python):
    status, _, imports = python("-X", "importtime", *RUN, "-c", "pass")
    assert status == 0 and "roiops_hook" in imports and "torch" not in imports


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*RUN, "--report"], "name a script"),
        ([*RUN, "--reprot", "job.py"], "unrecognized arguments: --reprot"),
        (["-E", *RUN, "job.py"], "-E, -I and -S"),
    ],
)
def test_what_cannot_work_is_refused(python, arguments, message):
    status, _, errors = python(*arguments, cwd=ROOT)
    assert status == 2 and message in errors


def test_a_python_without_roiops_is_unharmed(python, tmp_path):
    venv.create(tmp_path / "other", symlinks=True)
    (tmp_path / "job/torch").mkdir(parents=True)
    (tmp_path / "job/torch/__init__.py").write_text("import torch.nn")
    (tmp_path / "job/torch/nn.py").touch()
    (tmp_path / "job/child.py").write_text("import sys, torch; print('roiops' in sys.modules)")
    script = "import subprocess, sys; subprocess.run(sys.argv[1:], check=True)"
    child = [tmp_path / "other/bin/python", tmp_path / "job/child.py"]
    assert python(*RUN, "-c", script, *child, path=(), cwd=ROOT) == (0, "False\n", "")


def test_the_report_says_that_nothing_was_called(python, tmp_path):
    nothing = "No function that roiops replaces was called, so it changed nothing.\n"
    assert python(*RUN, "--report", "-c", "pass") == (0, "", nothing)
    status, _, errors = python(*RUN, "--report", "-c", "raise KeyboardInterrupt")
    assert status == -signal.SIGINT and errors.endswith(nothing)
    assert not list(tmp_path.iterdir())


def test_children_are_patched_and_counted_however_they_end(python, tmp_path):
    (tmp_path / "job.py").write_text("""
import multiprocessing, os, signal
def attend():
    import roiops, torch, MultiScaleDeformableAttention as compiled  # here roiops is what imports torch
    levels = torch.tensor([[1, 1]]), torch.tensor([0])
    points = torch.ones(1, 1, 1, 1, 1, 2), torch.ones(1, 1, 1, 1, 1)
    compiled.ms_deform_attn_forward(torch.ones(1, 1, 1, 1), *levels, *points, 1)
    os.kill(os.getpid(), signal.SIGKILL)
if __name__ == "__main__":
    from torchvision.ops import nms  # torchvision is half imported when torch is ready
    import torch
    nms(torch.ones(1, 4), torch.ones(1), 0.5)
    for method in ("fork", "spawn"):
        (child := multiprocessing.get_context(method).Process(target=attend)).start()
        child.join()
    raise KeyError
""")
    status, _, errors = python(*RUN, "--report", "job.py")
    assert status == 1
    assert [" ".join(line.split()) for line in errors.partition("KeyError\nKeyError\n")[2].splitlines()] == [
        "roiops served 3 of 3 calls of the functions that it replaces.",
        "served original function",
        "2 0 MultiScaleDeformableAttention.ms_deform_attn_forward",
        "1 0 torchvision.ops.boxes.nms",
    ], errors
