"""GPUs that torch can use and our kernels cannot. The GPUs are mocks."""

import ctypes.util
import warnings
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torchvision

from roiops import patch_torchvision
from roiops._adapters import cpu_fallback, serving
from roiops._adapters.detr import extension
from roiops._adapters.mmcv import ext
from roiops._runtime import gpus, native
from roiops._self_check import check

REAL_BUILD = native.core.cuda


class OnGpu(torch.Tensor):
    """Its data is on the CPU, but it claims to be on cuda:1."""

    is_cpu, is_cuda, device = False, True, torch.device("cuda", 1)
    __torch_function__ = torch._C._disabled_torch_function_impl


def tensor_on(index):
    return SimpleNamespace(is_cpu=False, is_cuda=True, is_quantized=False, device=torch.device("cuda", index))


@pytest.fixture
def build(monkeypatch):
    """A build for three GPUs. The first works, and the probe gives `build.error` on the two others."""
    current = []
    build = SimpleNamespace(version="12.8.93", architectures="80 90-real", error=209)
    build.probe = mock.Mock(side_effect=lambda: (build.error if current[-1] else 0, "CUDA's words", 12040))
    gpu = SimpleNamespace(name="Tesla T4", major=7, minor=5)
    monkeypatch.setattr(native.core, "cuda", build)
    monkeypatch.setattr(native, "_gpu_problems", {})
    monkeypatch.setattr(serving, "_told", set())
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    monkeypatch.setattr(torch.version, "hip", None)
    with mock.patch.multiple(
        torch.cuda,
        is_initialized=lambda: True,
        device_count=lambda: 3,
        device=lambda device: nullcontext(current.append(device)),
        get_device_properties=lambda index: gpu,
    ):
        yield build


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (35, r"built with CUDA 12\.8\.93, but the NVIDIA driver supports CUDA up to 12\.4\. Update"),
        (222, r"up to 12\.4 and cannot compile its PTX\. There is no machine code for Tesla T4.*Update"),
        (209, r"no kernels for Tesla T4 \(compute capability 7\.5\), only for sm_80\+PTX, sm_90"),
    ],
)
def test_a_direct_call_gives_the_cause_and_the_remedy(build, error, cause):
    build.error = error
    remedy = r"nvcc 12\.6 .*`ROIOPS_CUDA=1 TORCH_CUDA_ARCH_LIST=7\.5 pip install"
    with pytest.raises(RuntimeError, match=f"on cuda:1, but .*{cause}.*{remedy}"):
        native.device_guard(tensor_on(1))


def test_a_cpu_build_says_how_to_get_cuda(build, monkeypatch):
    monkeypatch.setattr(native.core, "cuda", None)
    with pytest.raises(RuntimeError, match=r"CPU alone.*nvcc.*ROIOPS_CUDA=1"):
        native.device_guard(tensor_on(0))


def test_amd_gpus_are_not_sent_to_nvcc(build, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert "AMD" in native.gpu_problem(0)
    assert "nvcc" not in native.gpu_problem(0)
    build.probe.assert_not_called()


def test_a_patch_warns_once_and_serves_the_gpus_that_work(build):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        served = [serving.on_our_devices(tensor_on(index)) for index in (0, 1, 2) * 2]
    assert served == [True, False, False] * 2
    assert ["TORCH_CUDA_ARCH_LIST=7.5" in str(each.message) for each in caught] == [True]
    assert build.probe.call_count == 3


def test_a_passing_error_is_not_held_against_the_gpu(build):
    build.error = 2  # out of memory
    assert not native.gpu_problem(1)
    build.error = 209
    assert native.gpu_problem(1)


def test_the_driver_is_left_alone_for_fake_gpus_and_after_a_fork(build):
    assert not native.gpu_problem(3)
    with mock.patch.object(torch.cuda, "is_initialized", lambda: False):
        assert not native.gpu_problem(1)
    build.probe.assert_not_called()
    assert native.gpu_problem(1)


def test_torch_compile_takes_the_answer_as_a_constant(build):
    def step(x):
        return x + serving.serves_gpu(0) + 2 * serving.serves_gpu(1)

    with pytest.warns(RuntimeWarning, match="Tesla T4"):
        assert torch.compile(step, backend="eager", fullgraph=True)(torch.zeros(1)).item() == 1


def test_torchvision_runs_its_own_op(build):
    boxes, scores = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 2.1]]), torch.tensor([1.0, 2])
    with patch_torchvision(), pytest.warns(RuntimeWarning, match="runs its own ops"):
        kept = torchvision.ops.nms(boxes.as_subclass(OnGpu), scores.as_subclass(OnGpu), 0.5)
    assert kept.tolist() == [1]


@pytest.mark.filterwarnings("ignore:roiops has no kernels")
def test_an_op_that_mmcv_lacks_fills_its_output_on_the_cpu(build):
    def loss(kind):
        logits, labels, out = torch.ones(2, 3), torch.tensor([0, 2]), torch.zeros(2, 3)
        given = [each.as_subclass(kind) for each in (logits, labels, torch.empty(0), out)]
        ext._find("sigmoid_focal_loss_forward")(*given, gamma=2.0, alpha=0.25)
        assert logits._version == 0  # autograd may have saved it
        return out

    assert torch.equal(loss(OnGpu), loss(torch.Tensor))
    assert loss(OnGpu).all()


@pytest.mark.filterwarnings("ignore:roiops has no kernels")
def test_a_result_from_the_cpu_returns_to_its_device(build, monkeypatch):
    monkeypatch.setattr(OnGpu, "device", mock.Mock(index=1))
    with mock.patch.object(cpu_fallback, "on_cpu") as on_cpu:
        assert extension.find("ms_deform_attn_forward")(torch.ones(1).as_subclass(OnGpu)) is on_cpu()
    found = cpu_fallback.on_cpu(lambda x: [x + 1], torch.device("meta"), (torch.ones(2),), {})
    assert found[0].is_meta


def test_the_self_check_names_each_gpu_that_cannot_be_used(build, capsys):
    with (
        mock.patch("roiops._self_check._failures", return_value={"nms": ""}) as failures,
        mock.patch.object(torch.cuda, "is_available", lambda: True),
    ):
        assert check() == 1
    assert [call.args for call in failures.call_args_list] == [("cpu",), ("cuda:0",)]
    assert "cuda:2  CANNOT BE USED: roiops has no kernels for Tesla T4" in capsys.readouterr().out


@pytest.mark.skipif(REAL_BUILD is None, reason="built without CUDA")
def test_the_real_runtime_reports_a_missing_driver(build):
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine has a driver")
    assert "the NVIDIA driver was not found" in gpus.diagnose(REAL_BUILD, 0)
