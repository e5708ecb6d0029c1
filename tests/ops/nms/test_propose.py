"""`propose`."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.models.detection.rpn import RegionProposalNetwork

from roiops import batched_nms, decode_boxes, propose, reference
from tests.ops.helpers import (
    FLOATS,
    INF,
    INTEGERS,
    NAN,
    WORKING,
    assert_near,
    assert_refuses,
    assert_same,
    each_dtype,
    each_refusal,
    in_a_row,
    moved,
    natively,
    normal,
    random_boxes,
    special_scores,
    spoiled,
    whole_numbers,
)


def unfused(anchors, scores, deltas, sizes, pre_nms, post_nms, threshold, min_size, level_sizes):
    results = []
    levels = np.repeat(np.arange(len(level_sizes)), level_sizes)
    for values, steps, size in zip(scores, deltas, sizes, strict=True):
        order = np.argsort(-values.double().cpu().numpy(), kind="stable")  # numpy puts NaN last
        rows = np.concatenate([order[levels[order] == level][:pre_nms] for level in range(len(level_sizes))])
        boxes = decode_boxes(steps, anchors)[rows].clamp(min=0).minimum(size.flip(0).repeat(2))
        large = (boxes[:, 2:] - boxes[:, :2] >= min_size).all(dim=1)
        boxes, values, ids = boxes[large], values[rows][large], size.new_tensor(levels[rows])[large]
        keep = batched_nms(boxes, values, ids, threshold, post_nms)
        padded = [
            torch.cat([x[keep], x.new_zeros(post_nms - len(keep), *x.shape[1:])]) for x in (boxes, values)
        ]
        results.append((*padded, torch.tensor(len(keep))))
    return tuple(map(torch.stack, zip(*results, strict=True)))


def assert_equals_unfused(device, *arguments):
    arguments = moved(arguments, device)
    found = propose(*arguments)
    assert_same(found, unfused(*arguments))
    return found


def rpn_output(images, count, field=60, seed=0):
    sizes = torch.tensor([field + 10, field + 30]) - 7 * torch.arange(images)[:, None]
    scores, deltas = normal(images, count, seed=seed), normal(images, count, 4, seed=seed + 1) / 4
    return random_boxes(count, field, seed=seed) - 5, scores, deltas, sizes


def chosen(device, scores, pre_nms, level_sizes=None, dtype=torch.float32):
    """Which anchors come out, in order, when none overlaps another."""
    count = len(scores)
    inputs = [in_a_row(count, 20), torch.as_tensor(scores, dtype=dtype)[None], torch.zeros(1, count, 4)]
    inputs = moved([*inputs, torch.tensor([[10, 20 * count]])], device)
    boxes, found, counts = propose(*inputs, pre_nms, count, level_sizes=level_sizes)
    rows = (boxes[0, : counts[0], 0] / 20).long()
    assert_same(found[0, : counts[0]], inputs[1][0, rows])
    return rows.tolist()


def test_a_literal_case(device):
    anchors = torch.tensor(
        [[0.0, 0, 10, 10], [1, 0, 11, 10], [20, 10, 40, 30], [0, 20, 10, 22], [5, 5, 9, 9]]
    )
    scores, deltas = torch.tensor([[5.0, 4, 3, 2, 1], [1, 2, 3, 4, -5]]), torch.zeros(2, 5, 4)
    deltas[1, 2, :2] = torch.tensor([-1.25, 0.5])
    inputs = moved([anchors, scores, deltas, torch.tensor([[25, 30], [100, 100]])], device)
    boxes, scores, counts = propose(*inputs, 4, 3, 0.7, 3.0)
    assert boxes.tolist() == [
        [[0, 0, 10, 10], [20, 10, 30, 25], [0, 0, 0, 0]],
        [[0, 20, 15, 40], [1, 0, 11, 10], [0, 0, 0, 0]],
    ]
    assert scores.tolist() == [[5, 3, 0], [3, 2, 0]]
    assert_same(counts, torch.tensor([2, 2]))


@each_dtype(WORKING)
@pytest.mark.parametrize(
    ("scores", "pre_nms", "level_sizes", "expected"),
    [
        ([1, 2, 1, 1, 2], 3, None, [1, 4, 0]),
        ([1, 1, 1, 2, 1, 1], 2, [3, 3], [3, 0, 1, 4]),
        ([1, 2, 3, 4, 5], 1, [0, 2, 0, 0, 3, 0], [4, 1]),
        ([1, 2, 3], 2**62, [1, 2], [2, 1, 0]),
        ([-0.0, 0, -0.0, 0], 3, None, [0, 1, 2]),
        ([NAN, -INF, -NAN, INF, -1], 4, None, [3, 4, 1, 0]),
        ([NAN, NAN, NAN, -INF], 1, [2, 2], [3, 0]),
    ],
    ids=["ties", "ties_across_levels", "empty_levels", "all", "zeros", "not_finite", "a_level_of_nan"],
)
def test_the_best_of_each_level_are_chosen(each_device, dtype, scores, pre_nms, level_sizes, expected):
    assert chosen(each_device, scores, pre_nms, level_sizes, dtype) == expected


@each_dtype(WORKING)
def test_scores_one_step_apart_do_not_tie(each_device, dtype):
    scores = 1 + torch.arange(300, dtype=dtype) * torch.finfo(dtype).eps
    assert chosen(each_device, scores, 3, dtype=dtype) == [299, 298, 297]
    assert chosen(each_device, -scores, 3, dtype=dtype) == [0, 1, 2]


def test_equal_scores_over_several_blocks(each_device):
    expected = [*range(40), *range(1023, 1065), *range(2049, 2089)]
    assert chosen(each_device, [0] * 3100, 40, [1023, 2, 1024, 1051]) == expected


@pytest.mark.parametrize(("level_sizes", "count"), [(None, 1), ([2, 1], 2), ([1, 1, 1], 3)])
def test_nms_stays_within_a_level(each_device, level_sizes, count):
    inputs = [in_a_row(3, 0), torch.ones(1, 3), torch.zeros(1, 3, 4), torch.tensor([[50, 50]])]
    assert propose(*moved(inputs, each_device), 3, 3, level_sizes=level_sizes)[2].tolist() == [count]


@pytest.mark.parametrize(
    ("delta", "min_size", "expected"),
    [
        ([0, 0, 0, 0], 10, [10, 10, 20, 20]),
        ([0, 0, 0, 0], 10.001, None),
        ([3.5, 0, 0, 0], 6, None),  # clipping comes first
        ([0, 0, INF, 99], 0, [0, 0, 50, 40]),
        ([0, 0, -INF, 0], 0, [15, 10, 15, 20]),
        ([INF, -INF, 0, 0], 0, [50, 0, 50, 0]),
        ([INF, 0, 0, 0], 1e-3, None),
        ([NAN, 0, 0, 0], 0, None),
        ([0, 0, 0, NAN], 0, None),
    ],
    ids=str,
)
def test_clipping_and_the_least_size(each_device, delta, min_size, expected):
    inputs = [[[10, 10, 20, 20]], [[1]], [[delta]], [[40, 50]]]
    inputs = [torch.tensor(values, dtype=torch.float32, device=each_device) for values in inputs]
    boxes, _, counts = propose(*inputs, 1, 1, 0.7, min_size)
    assert (boxes.tolist(), counts.tolist()) == ([[expected or [0] * 4]], [expected is not None])


def test_a_small_box_uses_up_a_place_but_drops_no_other(each_device):
    anchors = torch.tensor([[0.0, 0, 10, 9], [0, 0, 10, 10], [20, 20, 40, 40]])
    inputs = [anchors, torch.tensor([[3.0, 2, 1]]), torch.zeros(1, 3, 4), torch.tensor([[50, 50]])]
    assert propose(*moved(inputs, each_device), 2, 3, 0.7, 10.0)[1].tolist() == [[2, 0, 0]]


@pytest.mark.parametrize("sizes", [(0, 5, 3, 3), (2, 0, 3, 3), (2, 5, 0, 3), (2, 5, 3, 0)], ids=str)
def test_nothing_to_propose(each_device, sizes):
    images, count, pre_nms, post_nms = sizes
    found = propose(*moved(rpn_output(images, count), each_device), pre_nms, post_nms)
    zeros = torch.zeros(images, post_nms, 4)
    assert_same(found, (zeros, zeros[..., 0], torch.zeros(images, dtype=torch.int64)))


@settings(max_examples=12)
@given(
    seed=st.integers(0, 999),
    images=st.integers(1, 2),
    levels=st.lists(st.integers(0, 20), min_size=1, max_size=8).filter(sum),
    pre_nms=st.sampled_from([1, 5, 12, 200]),
    post_nms=st.sampled_from([1, 9, 200]),
    threshold=st.sampled_from([0, 0.3, 0.7]),
    min_size=st.sampled_from([0, 8]),
)
def test_odd_values_match_the_reference(
    each_device, seed, images, levels, pre_nms, post_nms, threshold, min_size
):
    anchors, scores, deltas, sizes = rpn_output(images, sum(levels), 30, seed)
    deltas[..., 2:] = 0  # so that no result depends on how `exp` rounds
    inputs = [spoiled(anchors, seed), special_scores(*scores.shape, seed=seed), spoiled(deltas, seed + 1)]
    arguments = [*inputs, sizes, pre_nms, post_nms, threshold, min_size, levels]
    assert_near(propose(*moved(arguments, each_device)), reference.propose(*arguments))


@each_dtype(WORKING)
@pytest.mark.parametrize("level_sizes", [[200], [130, 0, 50, 20]], ids=["one_level", "pyramid"])
def test_equals_the_unfused_ops(device, dtype, level_sizes):
    anchors, scores, deltas, sizes = rpn_output(2, 200)
    inputs = [anchors, scores.to(dtype), spoiled(deltas).to(dtype), sizes]
    assert_equals_unfused(device, *inputs, 45, 100, 0.4, 3.0, level_sizes)


@pytest.mark.parametrize(
    ("level_sizes", "pre_nms", "post_nms"),
    [([2100], 1100, 1200), ([1300, 1024, 0, 400, 300, 33, 1, 42], 260, 1050)],
    ids=["one_level", "eight_levels"],
)
def test_several_blocks_and_chunks_equal_the_unfused_ops(each_device, level_sizes, pre_nms, post_nms):
    anchors, scores, deltas, sizes = rpn_output(2, sum(level_sizes), field=400)
    sizes[1] = 150  # most of this image's boxes are clipped away
    arguments = [anchors, whole_numbers(*scores.shape, reach=6), deltas, sizes, pre_nms, post_nms]
    *_, counts = assert_equals_unfused(each_device, *arguments, 0.5, 2.0, level_sizes)
    assert 0 < counts[1] < 500 < 900 < counts[0]


@each_dtype(WORKING)
@pytest.mark.parametrize("kind", ["spread", "one_step_apart", "few_values", "odd_values", "mostly_nan"])
def test_a_few_are_selected_from_long_levels(each_device, dtype, kind):
    sizes = [4500, 30, 0, 2049]
    count, places = sum(sizes), torch.arange(sum(sizes))
    scores = {
        "spread": normal(count),
        "one_step_apart": 1 + (places * 37 % count).to(dtype) * torch.finfo(dtype).eps,
        "few_values": whole_numbers(count, reach=60),
        "odd_values": special_scores(count),
        "mostly_nan": torch.where(places % 50 == 0, normal(count), NAN),
    }[kind].to(dtype)
    order, levels = np.argsort(-scores.numpy(), kind="stable"), np.repeat(np.arange(4), sizes)
    best = np.concatenate([order[levels[order] == level][:100] for level in range(4)])
    assert chosen(each_device, scores, 100, sizes, dtype) == order[np.isin(order, best)].tolist()


@pytest.mark.parametrize("pre_nms", [1, 299, 300, 301])
def test_a_cut_at_either_end_of_a_run_of_equal_scores(each_device, pre_nms):
    scores = [-(index % 7) for index in range(2100)]
    assert chosen(each_device, scores, pre_nms) == [*range(0, 2100, 7), 1][:pre_nms]


def test_each_image_has_its_own_cut(each_device):
    anchors, scores, deltas, sizes = rpn_output(3, 4700, field=400)
    scores = scores * torch.tensor([[1.0], [0], [1e-3]]) + torch.tensor([[0.0], [1], [-5]])
    assert_equals_unfused(each_device, anchors, scores, deltas, sizes, 70, 120, 0.5, 2.0, [2500, 2200])


@natively
def test_a_long_level_of_equal_scores(each_device):
    scores = torch.zeros(1, 134_000)  # selecting leaves out none of them
    inputs = [in_a_row(134_000, 20), scores, torch.zeros(1, 134_000, 4), torch.tensor([[10, 2**22]])]
    boxes, _, counts = propose(*moved(inputs, each_device), 2, 7, level_sizes=[132_090, 1100, 810])
    assert (boxes[0, :, 0] / 20).tolist() == [0, 1, 132_090, 132_091, 133_190, 133_191, 0]
    assert counts.tolist() == [6]


@each_dtype(FLOATS + INTEGERS)
def test_every_dtype(each_device, dtype):
    anchors, scores, deltas, sizes = rpn_output(1, 20, 30)
    floats = dtype if dtype in FLOATS else torch.float32
    inputs = [(anchors + 5).to(dtype), scores.to(floats), deltas.to(floats), sizes.to(dtype)]
    found = propose(*moved(inputs, each_device), 15, 12, 0.3)
    assert [x.dtype for x in found[:2]] == [torch.promote_types(floats, torch.float32), floats]
    assert_near(found, reference.propose(inputs[0].to(found[0].dtype), *inputs[1:], 15, 12, 0.3))


@pytest.mark.parametrize("wide", range(4), ids=["anchors", "scores", "deltas", "image_sizes"])
def test_one_float64_input(each_device, wide):
    inputs = [x.double() if index == wide else x for index, x in enumerate(rpn_output(2, 20))]
    assert_near(propose(*moved(inputs, each_device), 15, 12), reference.propose(*inputs, 15, 12))


def test_a_heads_permuted_output_gives_the_same_and_no_gradient(each_device):
    anchors, scores, deltas, sizes = moved(rpn_output(2, 40), each_device)
    views = [
        x.transpose(0, -1).contiguous().transpose(0, -1).requires_grad_() for x in (anchors, scores, deltas)
    ]
    found = propose(*views, sizes[:1].expand(2, 2), 30, 20)
    assert_same(found, propose(anchors, scores, deltas, sizes[[0, 0]], 30, 20))
    assert not any(x.requires_grad for x in found)


@pytest.mark.parametrize("level_sizes", [[900], [640, 200, 60]], ids=["one_level", "pyramid"])
def test_matches_torchvision(each_device, level_sizes):
    anchors, scores, deltas, sizes = inputs = rpn_output(2, 900, field=100)
    rpn = RegionProposalNetwork(
        None, None, 0.7, 0.3, 256, 0.5, {"testing": 150}, {"testing": 200}, 0.5
    ).eval()
    decoded = rpn.box_coder.decode(deltas.view(-1, 4), [anchors] * 2).view(2, -1, 4)
    expected = rpn.filter_proposals(decoded, scores, sizes.tolist(), level_sizes)
    found = propose(*moved(inputs, each_device), 150, 200, 0.5, rpn.min_size, level_sizes)
    for boxes, logits, count, *theirs in zip(*found, *expected, strict=True):
        assert_near([boxes[:count], logits[:count].sigmoid()], theirs)


ARGUMENTS = {
    **dict(zip(["anchors", "scores", "deltas", "image_sizes"], rpn_output(2, 9), strict=True)),
    "pre_nms": 5,
    "post_nms": 3,
    "threshold": 0.7,
    "min_size": 0.0,
    "level_sizes": None,
}
BAD_VALUES = [
    ({"anchors": torch.zeros(2, 9, 4)}, ValueError, r"anchors must be \[N, 4\].*got \[2, 9, 4\]"),
    ({"anchors": torch.zeros(9, 4, device="meta")}, ValueError, "anchors.*device.*got meta"),
    ({"scores": torch.zeros(9)}, ValueError, r"scores must be \[B, 9\].*got \[9\]"),
    ({"scores": torch.zeros(2, 8)}, ValueError, r"scores.*got \[2, 8\]"),
    ({"scores": torch.zeros(2, 9).long()}, TypeError, "scores.*got torch.int64"),
    ({"deltas": torch.zeros(2, 36)}, ValueError, r"deltas must be \[2, 9, 4\], got \[2, 36\]"),
    ({"deltas": torch.zeros(2, 9, 4).to_sparse()}, TypeError, "deltas.*dense"),
    ({"image_sizes": torch.ones(1, 2)}, ValueError, r"image_sizes must be \[2, 2\].*got \[1, 2\]"),
    ({"image_sizes": torch.ones(2, 2, device="meta")}, ValueError, "image_sizes.*device.*got meta"),
    ({"pre_nms": -1}, ValueError, "pre_nms.*0 or more, got -1"),
    ({"post_nms": -1}, ValueError, "post_nms.*0 or more, got -1"),
    ({"post_nms": 2**40}, ValueError, "post_nms must be at most"),
    ({"threshold": NAN}, ValueError, "iou_threshold.*got nan"),
    ({"min_size": NAN}, ValueError, "min_size.*got nan"),
    ({"min_size": -1.0}, ValueError, "min_size.*got -1"),
    ({"level_sizes": [4, 4]}, ValueError, r"level_sizes.*9 anchors, got \[4, 4\]"),
    ({"level_sizes": [10, -1]}, ValueError, r"level_sizes.*got \[10, -1\]"),
    ({"level_sizes": []}, ValueError, r"level_sizes.*got \[\]"),
    ({"level_sizes": [1] * 9}, ValueError, "level_sizes must be 1 to 8"),
]
BAD_TYPES = [
    ({"anchors": [torch.zeros(9, 4)]}, TypeError, "anchors must be a tensor, got list"),
    ({"image_sizes": [(9, 9)] * 2}, TypeError, "image_sizes must be a tensor, got list"),
    ({"pre_nms": 2.5}, TypeError, "pre_nms.*integer, got 2.5"),
    ({"post_nms": None}, TypeError, "post_nms.*integer, got None"),
    ({"min_size": "1"}, TypeError, "min_size.*number, got '1'"),
    ({"level_sizes": 9}, TypeError, "level_sizes.*list.*got 9"),
    ({"level_sizes": [4.5, 4.5]}, TypeError, "level_sizes.*integer, got 4.5"),
]


@each_refusal(BAD_VALUES + BAD_TYPES)
def test_bad_input(changes, error, message):
    assert_refuses(propose, ARGUMENTS, changes, error, message)


@each_refusal(BAD_VALUES)
def test_bad_input_to_the_registered_op(changes, error, message):
    assert_refuses(torch.ops.roiops.propose, ARGUMENTS, changes, error, message)


def test_too_many_anchors():
    zeros = torch.zeros(()).expand(1, 2**31, 4)
    with pytest.raises(ValueError, match=r"anchors: the number.*at most"):
        propose(zeros[0], zeros[..., 0], zeros, torch.ones(1, 2), 1, 1)
