"""`select_detections`."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from roiops import padded_nms, reference, select_detections
from tests.ops.helpers import (
    FLOATS,
    INF,
    INTEGERS,
    NAN,
    WORKING,
    allocations,
    assert_refuses,
    assert_same,
    each_dtype,
    each_refusal,
    in_a_row,
    misaligned,
    moved,
    natively,
    normal,
    on,
    random_boxes,
    require_gpu_memory,
    spaced,
    special_scores,
    spoiled,
    threads,
    whole_numbers,
)


def by_padded_nms(boxes, scores, threshold, least, most):
    """Quick enough for large input. It pads as the reference does."""
    boxes = (boxes if boxes.dim() == 4 else boxes[:, :, None]).expand(*scores.shape, 4).flatten(1, 2)
    labels = torch.arange(scores.shape[2]).expand_as(scores).flatten(1)
    keep, counts = padded_nms(boxes, scores.flatten(1), threshold, most, labels, least)
    parts = [part[torch.arange(len(keep))[:, None], keep] for part in (boxes, scores.flatten(1), labels)]
    for part in parts:
        part[keep < 0] = 0
    return *parts, counts


def assert_matches(oracle, device, boxes, scores, *settings, layout=lambda x: x):
    found = select_detections(layout(boxes.to(device)), layout(scores.to(device)), *settings)
    assert_same(found, oracle(boxes, scores, *settings))
    return found


def boxes_for(scores, shared, field=30, seed=0):
    shape = scores.shape[: 2 if shared else 3]
    return random_boxes(shape.numel(), field, seed=seed).view(*shape, 4)


def sliced(tensor):
    """Without a first column that would beat every other."""
    return torch.cat([torch.full_like(tensor[:, :, :1], 999), tensor], dim=2)[:, :, 1:]


def transposed(tensor):
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


IN_PLACE = {
    "contiguous": torch.Tensor.contiguous,
    "misaligned": misaligned,
    "sliced": sliced,
    "transposed": transposed,
    "transposed_and_cropped": lambda x: sliced(x.transpose(1, 2)).transpose(1, 2),
    "rows_first": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
}
LAYOUTS = IN_PLACE | {"spaced": spaced}
each_sharing = pytest.mark.parametrize("shared", [True, False], ids=["shared", "for_each_class"])


@pytest.mark.parametrize(
    ("least", "most", "pairs"),
    [
        (0.0, 6, [(1, 1), (0, 0), (2, 0), (2, 1)]),
        (0.0, 2, [(1, 1), (0, 0)]),
        (0.25, 3, [(1, 1), (0, 0)]),
        (1.0, 2, []),
        (0.0, 0, []),
    ],
    ids=["padded", "cut", "threshold", "none_above", "none_wanted"],
)
def test_literal_cases(device, least, most, pairs):
    boxes = [[0.0, 0, 10, 10], [1, 0, 11, 10], [20, 0, 30, 10]]
    scores = [[0.75, 0.5], [0.75, 1], [0.25, 0.25]]
    found = select_detections(
        *moved([torch.tensor([boxes]), torch.tensor([scores])], device), 0.5, least, most
    )
    padding = most - len(pairs)
    assert found[0][0].tolist() == [boxes[row] for row, _ in pairs] + [[0] * 4] * padding
    assert found[1][0].tolist() == [scores[row][column] for row, column in pairs] + [0] * padding
    assert found[2][0].tolist() == [column for _, column in pairs] + [0] * padding
    assert found[3].tolist() == [len(pairs)]


@each_dtype(WORKING)
@pytest.mark.parametrize(
    ("least", "expected"),
    [(None, [5, 4, 2, 3, 6, 1, 0]), (-INF, [5, 4, 2, 3, 6]), (-0.0, [5, 4]), (0.1, [5]), (INF, [])],
)
def test_only_scores_above_the_threshold_take_part(each_device, dtype, least, expected):
    scores = torch.tensor([[[NAN, -INF, -0.0, 0, 0.1, INF, -1]]], dtype=dtype, device=each_device)
    _, _, labels, count = select_detections(scores.new_ones(1, 1, 4), scores, 0.5, least, 7)
    assert labels[0, : int(count)].tolist() == expected


def test_half_precision_scores_meet_the_threshold_in_float32(device):
    scores = torch.full((1, 1, 70), 0.1, dtype=torch.bfloat16, device=device)  # 0.1001
    assert select_detections(scores.new_ones(1, 1, 4), scores, 0.5, 0.1, 80)[3].tolist() == [70]


@pytest.mark.parametrize("shape", [(0, 5, 2), (2, 0, 2), (2, 5, 0)], ids=str)
@each_sharing
def test_empty_input(each_device, shape, shared):
    scores = torch.ones(shape)
    found = assert_matches(
        reference.select_detections, each_device, boxes_for(scores, shared), scores, 0.5, 0, 3
    )
    assert found[0].shape == (shape[0], 3, 4) and not any(part.any() for part in found)


@given(
    seed=st.integers(0, 999),
    shape=st.tuples(st.integers(1, 2), st.integers(1, 20), st.integers(1, 5)),
    shared=st.booleans(),
    layout=st.sampled_from(list(LAYOUTS)),
    threshold=st.sampled_from([0, 0.3, 0.7, 1]),
    least=st.sampled_from([None, -INF, 0, 1]),
    most=st.sampled_from([1, 7, 33, 130]),
)
def test_odd_values_match_the_reference(each_device, seed, shape, shared, layout, threshold, least, most):
    scores = special_scores(*shape, seed=seed)
    arguments = (spoiled(boxes_for(scores, shared, seed=seed).round(), seed), scores, threshold, least, most)
    assert_matches(reference.select_detections, each_device, *arguments, layout=LAYOUTS[layout])


@each_dtype(FLOATS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_lines_of_every_length_are_read_to_their_ends_and_no_further(device, dtype, layout):
    for rows, columns in ((67, 1), (1, 67), (3, 64), (130, 2), (5, 17)):
        scores = whole_numbers(2, rows, columns, reach=2, dtype=dtype)
        scores[:, -1], scores[:, :, -1] = 1, 2
        boxes = in_a_row(rows, 20).expand(2, -1, -1).contiguous()
        arguments = (boxes, scores, 0.5, 0, rows * columns)
        assert_matches(by_padded_nms, device, *arguments, layout=LAYOUTS[layout])


@each_dtype(FLOATS + INTEGERS)
@each_sharing
def test_boxes_have_a_dtype_of_their_own(each_device, dtype, shared):
    scores = normal(2, 20, 3)
    boxes = boxes_for(scores, shared).to(dtype)
    found = assert_matches(reference.select_detections, each_device, boxes, scores, 0.2, -0.5, 40)
    assert found[0].dtype == (dtype if dtype.is_floating_point else torch.float32)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_any_dimension_may_be_expanded(each_device, dim):
    scores = normal(2, 9, 70)
    views = [x.to(each_device).narrow(dim, 0, 1).expand_as(x) for x in (boxes_for(scores, False), scores)]
    expected = reference.select_detections(*moved(views, "cpu"), 0.3, 1, 200)
    assert_same(select_detections(*views, 0.3, 1, 200), expected)


@each_sharing
def test_several_chunks_of_candidates(each_device, shared):
    scores = whole_numbers(2, 400, 6, reach=40)
    arguments = (boxes_for(scores, shared, field=80), scores, 0.3, -20, 1500)
    counts = assert_matches(by_padded_nms, each_device, *arguments, layout=transposed)[3]
    assert 500 < counts.min() <= counts.max() < 1500


@natively
@each_dtype(WORKING)
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.parametrize("reach", [0, 3, 10**6], ids=["all_tie", "many_tie", "few_tie"])
@pytest.mark.parametrize(
    ("field", "most"), [(3000, 100), (10, 100), (10, 5000)], ids=["soon", "late", "never"]
)
def test_it_is_exact_when_all_pass_whenever_the_output_fills(each_device, dtype, layout, reach, field, most):
    scores = whole_numbers(1, 5000, 7, reach=reach, dtype=dtype)
    arguments = (boxes_for(scores, True, field), scores, 0.1, -INF, most)
    assert_matches(by_padded_nms, each_device, *arguments, layout=LAYOUTS[layout])


@on("cpu", fixture="device_backend")
@pytest.mark.parametrize("layout", ["contiguous", "sliced", "transposed"])
@pytest.mark.parametrize("images", [1, 3])
def test_threads_share_the_scores(each_device, layout, images):
    scores = whole_numbers(images, 8400, 81, reach=200)
    with threads(5):
        arguments = (boxes_for(scores, True, 100), scores, 0.3, 197, 4000)
        assert_matches(by_padded_nms, each_device, *arguments, layout=LAYOUTS[layout])


@on("cpu", "emulated", fixture="device_backend")
@pytest.mark.parametrize("layout", IN_PLACE)
@each_sharing
def test_the_usual_input_is_not_copied(device_backend, layout, shared):
    scores = normal(2, 300, 80, dtype=torch.float16)
    arguments = [LAYOUTS[layout](x) for x in (boxes_for(scores, shared).half(), scores)]
    with allocations() as sizes:
        select_detections(*arguments, 0.5, 3.0, 10)
    if device_backend.kind == "emulated":
        assert sizes.pop() < 16 * scores.numel() + 2**20  # room to sort them all
    assert 0 < sum(sizes) < 1000


@natively
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_offsets_beyond_31_bits(each_device, dim):
    require_gpu_memory(each_device, 5)
    scores = normal(3, 3, 3, dtype=torch.float16)
    boxes = boxes_for(scores, False).half()
    memory = torch.empty(2**31 + 999, dtype=torch.float16, device=each_device)  # most is never touched
    box_strides, score_strides = [36, 12, 4, 1], [9, 1, 1]
    score_strides[1 if dim < 2 else 0] = 3
    box_strides[dim] = score_strides[dim] = 2**30
    far_boxes = memory.as_strided(boxes.shape, box_strides, 200).copy_(boxes)
    far_scores = memory.as_strided(scores.shape, score_strides).copy_(scores)
    expected = reference.select_detections(boxes, scores, 0.2, -1, 9)
    assert_same(select_detections(far_boxes, far_scores, 0.2, -1, 9), expected)


def test_no_result_has_a_gradient():
    scores = normal(1, 5, 2).requires_grad_()
    found = select_detections(boxes_for(scores, True).requires_grad_(), scores, 0.5, 0.0, 3)
    assert not any(part.requires_grad for part in found)


ARGUMENTS = {
    "boxes": torch.zeros(2, 5, 4),
    "scores": torch.ones(2, 5, 3),
    "iou_threshold": 0.5,
    "score_threshold": 0.0,
    "max_output": 3,
}
BAD_VALUES = [
    ({"boxes": torch.zeros(5, 4)}, ValueError, r"boxes must be \[2, 5, 4\].*got \[5, 4\]"),
    ({"boxes": torch.zeros(2, 5, 12)}, ValueError, r"boxes.*\[B, N, K, 4\].*got \[2, 5, 12\]"),
    ({"boxes": torch.zeros(2, 5, 4, 4)}, ValueError, r"boxes must be \[2, 5, 3, 4\].*got \[2, 5, 4, 4\]"),
    ({"boxes": torch.zeros(2, 5, 4).bool()}, TypeError, "boxes.*got torch.bool"),
    ({"boxes": torch.zeros(2, 5, 4, device="meta")}, ValueError, "boxes.*device.*got meta"),
    ({"scores": torch.zeros(2, 5)}, ValueError, r"scores must be \[B, N, K\], got \[2, 5\]"),
    ({"scores": torch.zeros(2, 5, 3).long()}, TypeError, "scores.*got torch.int64"),
    ({"scores": torch.zeros(2, 5, 3).to_sparse()}, TypeError, "scores.*dense"),
    ({"iou_threshold": NAN}, ValueError, "iou_threshold.*got nan"),
    ({"score_threshold": NAN}, ValueError, "score_threshold.*got nan"),
    ({"max_output": -1}, ValueError, "max_output.*0 or more, got -1"),
    ({"max_output": 2**40}, ValueError, "max_output must be at most"),
]
BAD_TYPES = [
    ({"scores": [1.0]}, TypeError, "scores must be a tensor, got list"),
    ({"max_output": 0.25}, TypeError, "max_output.*integer, got 0.25"),
    ({"score_threshold": "0"}, TypeError, "score_threshold.*number, got '0'"),
]


@each_refusal(BAD_VALUES + BAD_TYPES)
def test_bad_input(changes, error, message):
    assert_refuses(select_detections, ARGUMENTS, changes, error, message)


@each_refusal(BAD_VALUES)
def test_bad_input_to_the_registered_op(changes, error, message):
    assert_refuses(torch.ops.roiops.select_detections, ARGUMENTS, changes, error, message)


def test_too_many_scores():
    boxes, scores = torch.zeros(()).expand(1, 2**16, 4), torch.zeros(()).expand(1, 2**16, 2**15)
    with pytest.raises(ValueError, match=r"number of scores.*at most"):
        select_detections(boxes, scores, 0.5, 0.0, 1)
