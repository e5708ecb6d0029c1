"""How setup.py chooses what to build."""

import pytest

import setup


@pytest.fixture
def nvcc(tmp_path, monkeypatch):
    fake = tmp_path / "nvcc"
    fake.write_text("#!/bin/sh\necho sm_60 sm_70 sm_75 sm_80 sm_86 sm_90\n")
    fake.chmod(0o755)
    monkeypatch.setenv("CUDACXX", str(fake))
    monkeypatch.delenv("ROIOPS_CUDA", raising=False)
    return str(fake)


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


def test_default_architectures_are_those_that_nvcc_knows(nvcc):
    assert setup.default_architectures(nvcc) == ["70-real", "75-real", "80", "90-real"]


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
