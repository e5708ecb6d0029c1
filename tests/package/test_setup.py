"""How setup.py chooses what to build."""

import pytest

import setup

ALL = ["75-real", "80", "90-real"]  # of those that the stand-in for nvcc knows


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def nvcc(tmp_path, monkeypatch):
    fake = program(tmp_path / "nvcc", "echo sm_60 sm_75 sm_80 sm_86 sm_87 sm_90")
    monkeypatch.setenv("CUDACXX", fake)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("ROIOPS_CUDA", raising=False)
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    return fake


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", []),
        ("8.6", ["86-real"]),
        ("7.5;8.0 9.0a+PTX", ["75-real", "80-real", "90a"]),
        ("Ampere;12.0", ["80-real", "86", "120-real"]),
    ],
)
def test_torch_cuda_arch_list(text, expected):
    assert setup.requested_architectures(text) == expected


@pytest.mark.parametrize("entry", ["sm_90", "6.1"])
def test_an_unusable_architecture_is_named(entry):
    with pytest.raises(SystemExit, match=entry):
        setup.requested_architectures(entry)


@pytest.mark.parametrize(
    ("nvidia_smi", "expected"),
    [
        ("echo 8.6", ["86"]),
        ("echo 9.0; echo 7.5; echo 9.0", ["75-real", "90"]),
        ("echo 12.0", ["90"]),  # newer than nvcc
        ("echo 9.0; echo 12.0", ["90"]),
        ("echo 8.9; echo 9.0", ["80", "90"]),
        ("echo 6.0; echo 8.0", ["80"]),  # older than roiops
        ("echo 7.0; echo 8.0", ["80"]),  # older than nvcc
        ("echo 7.0", ALL),
        ("true", ALL),
        ("echo 8.6; echo '[N/A]'", ALL),
        ("echo 8.6; exit 15", ALL),
        ("echo NVIDIA-SMI has failed; exit 9", ALL),
        (None, ALL),
    ],
)
def test_the_default_is_the_gpus_that_are_present(nvcc, tmp_path, nvidia_smi, expected):
    if nvidia_smi:
        program(tmp_path / "nvidia-smi", nvidia_smi)
    assert setup.choose_architectures(nvcc) == expected


def test_a_gpu_that_is_left_out_is_named(capsys):
    assert setup.architectures_for({61, 80}, known={61, 80}) == ["80"]
    assert "sm_61" in capsys.readouterr().err


@pytest.mark.parametrize(("text", "expected"), [("all", ALL), ("All", ALL), ("7.5", ["75-real"])])
def test_a_list_overrides_the_gpus_that_are_present(nvcc, tmp_path, monkeypatch, text, expected):
    program(tmp_path / "nvidia-smi", "echo 8.6")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", text)
    assert setup.choose_architectures(nvcc) == expected


def test_cuda_is_built_when_nvcc_is_found_unless_forced_off(nvcc, monkeypatch):
    assert setup.find_nvcc() == nvcc
    monkeypatch.setenv("ROIOPS_CUDA", "0")
    assert setup.find_nvcc() is None


def test_a_missing_nvcc_is_an_error_only_when_cuda_is_forced(nvcc, monkeypatch):
    monkeypatch.setattr(setup.shutil, "which", lambda name: None)
    assert setup.find_nvcc() is None
    monkeypatch.setenv("ROIOPS_CUDA", "1")
    with pytest.raises(SystemExit, match="no nvcc"):
        setup.find_nvcc()
