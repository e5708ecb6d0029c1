"""A few of the mutants that `make mutants` tries, each with one small input that shows it."""

import pytest
import torch

import roiops
from tests import emulator
from tests.emulator import mutants
from tests.ops.helpers import normal, random_boxes


def suppress():
    """Two chunks of candidates, so that blocks pass kept boxes on."""
    roiops.nms(random_boxes(1300, field=60, sides=(30, 60)), normal(1300), 0.5)


def soften():
    roiops.soft_nms(random_boxes(300, field=300), normal(300).abs())


def pool():
    features = torch.ones(1, 1, 4, 4, requires_grad=True)
    roiops.roi_align(features, torch.tensor([[0.0, 0, 0, 3, 3]] * 2), 1).sum().backward()


def site_of(file, text, offset):
    lines = (mutants.KERNELS / file).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if text in line]
    return f"{file}:{number + offset}"


# The input, and the site as a file, a text in it and a number of lines from there.
MUTANTS = {
    "nms_atomic": (suppress, "nms/suppress.cu", "atomicOr(state().dropped", 0),
    "nms_barrier_after_comparing": (suppress, "nms/suppress.cu", "atomicOr(state().dropped", 1),
    "nms_barrier_after_deciding": (suppress, "nms/suppress.cu", "state().dropped[lane] = 0", 1),
    "nms_release_fence": (suppress, "nms/suppress.cu", "atomicAdd(&state().compared", -1),
    "nms_acquire_fence": (suppress, "nms/suppress.cu", "return seen;", -1),
    "soft_nms_link": (soften, "nms/soft_nms.cu", "old = atomicMax(links", 0),
    "roi_align_sum": (pool, "pooling/roi_align.cuh", "atomicAdd(", 0),
}


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_races(race_detector, name):
    call, *place = MUTANTS[name]
    site = site_of(*place)
    assert site in mutants.sites()
    races = pytest.raises(RuntimeError, match="race in global memory")
    with emulator.emulated("random", "h100"), mutants.mutated(site), races:
        for _ in range(20):  # which block takes which task is left to chance
            call()


@pytest.mark.parametrize("call", [suppress, soften, pool])
def test_the_same_inputs_are_clean_and_reach_those_lines(call):
    with emulator.emulated("random", "h100"):
        reached = mutants.sites_reached_by(call)
    assert {site_of(*place) for own, *place in MUTANTS.values() if own is call} <= reached
    assert reached <= set(mutants.sites())
