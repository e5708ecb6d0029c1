"""Inference from a padded batch to padded detections."""

import math
from dataclasses import replace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from detector import PaddedDetector
from detector.model.rcnn import build_model
from detector.model.selection import PaddedDetections, best_detections
from tests.ops.helpers import allocations, normal, random_boxes

SHAPES = [(2, 100, 4), (2, 100), (2, 100), (2,)]


@pytest.fixture(params=["faster", "fast"])
def padded(request, model):
    """Both detectors. Fast R-CNN also takes the other pooler, and more classes than can pass together."""
    if request.param == "fast":
        classes = tuple(map(str, range(120)))
        model = build_model(replace(model.config, has_rpn=False, pooler="align", classes=classes))
        torch.nn.init.normal_(model.head.classes.weight)
    return PaddedDetector(model).requires_grad_(False)


@pytest.fixture
def cuda(device_backend):
    if device_backend.kind != "cuda":
        pytest.skip("needs a GPU")
    return device_backend.device


def inputs(padded, seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    tensors = [
        torch.rand(2, 3, 60, 80, generator=generator),
        torch.tensor([[60, 80], [33 + seed, 50 - seed]]),
    ]
    if not padded.model.config.has_rpn:
        corners = torch.rand(2, 12, 2, generator=generator) * 30
        tensors += [torch.cat([corners, corners + 20], dim=2), torch.tensor([12, 3 + seed])]
    return tuple(tensor.to(device) for tensor in tensors)


def test_it_is_the_list_form_whatever_the_padding_holds(padded):
    batch, sizes, *rest = inputs(padded, 0)
    lists = [[batch[0], batch[1, :, :33, :50]]]
    batch[1, :, 33:] = batch[1, :, :, 50:] = math.nan
    if rest:
        lists.append([rest[0][0], rest[0][1, :3]])
        rest[0][1, 6:] = math.nan
    found = PaddedDetections(*padded(batch, sizes, *rest))
    torch.testing.assert_close(found.unpadded(), padded.model(*lists, resize=False))
    assert 0 < found.counts[1] < 100
    for values in found[:3]:
        assert not values[1, found.counts[1] :].any()


def test_padded_proposals_never_become_detections(model):
    batch, sizes = torch.rand(2, 3, 64, 64), torch.tensor([[64, 64], [64, 64]])
    proposals = torch.tensor([[0.0, 0, 16, 16], [32, 32, 64, 64]]).expand(2, 2, 4)
    model.config = replace(model.config, score_threshold=0.0)
    found = model.eval().detect(model.features(batch, sizes), sizes, proposals, torch.tensor([1, 0]))
    assert found.counts.tolist() == [3, 0]
    assert found.boxes.max() < 32


@pytest.mark.parametrize("least", [0.0, 0.01])
def test_a_thousand_classes_take_no_block_larger_than_their_boxes(model, least):
    boxes, scores = random_boxes(40 * 1203).view(1, 40, 1203, 4), (3 * normal(1, 40, 1203)).softmax(dim=2)
    config = replace(model.config, score_threshold=least, voting_iou=0.7)
    with allocations() as sizes:
        found = best_detections(boxes, scores, torch.tensor([[140, 140]]), config)
    assert max(sizes) <= boxes.nbytes
    assert found.counts == 100 and found.labels[0, 0] == scores.argmax() % 1203 + 1


def test_mistakes_are_named(padded):
    batch, sizes, *rest = inputs(padded, 0)
    mistakes = [
        ((batch.byte(), sizes, *rest), "batch must be a float tensor"),
        ((batch[0], sizes, *rest), r"batch must be \[B, 3, H, W\]"),
        ((batch, sizes.tolist(), *rest), "sizes must be a tensor, got list"),
        ((batch, sizes[:1], *rest), r"sizes must be \[2, 2\]"),
        ((batch, sizes.to("meta"), *rest), "sizes must be on the batch's device"),
    ]
    if rest:
        mistakes.append(((batch, sizes, rest[0][:, :0], rest[1]), "proposals must be .* not empty"))
        mistakes.append(((batch, sizes, rest[0], rest[1][:1]), r"counts must be \[2\]"))
    for arguments, message in mistakes:
        with pytest.raises((TypeError, ValueError), match=message):
            padded(*arguments)
    with pytest.raises(RuntimeError, match="eval mode"):
        padded.train()(batch, sizes, *rest)


def test_it_compiles_to_one_graph(padded):
    torch.compiler.reset()
    compiled = torch.compile(padded.model.forward_padded, fullgraph=True, backend="aot_eager")
    compiled(*inputs(padded, 0))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(tuple(compiled(*inputs(padded, 1))), padded(*inputs(padded, 1)))


def test_it_exports(padded):
    program = torch.export.export(padded, inputs(padded, 0))
    assert not program.range_constraints
    torch.testing.assert_close(program.module()(*inputs(padded, 1)), padded(*inputs(padded, 1)))


class OnTheDevice(TorchDispatchMode):
    """Fails on any op that takes or makes a tensor elsewhere, as a copy from a Python list does."""

    def __init__(self, device):
        super().__init__()
        self.device, self.ops = device, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.ops.add(op.overloadpacket)
        for value in torch.utils._pytree.tree_leaves((args, kwargs, result)):
            assert not isinstance(value, torch.Tensor) or value.device == self.device, op
        return result


def test_the_shapes_are_static_and_nothing_leaves_the_device(padded):
    """Fake tensors hold no values, so an op whose shape or result the host needs would raise."""
    device, given = torch.device("cuda", 0), inputs(padded, 0)
    state = dict(padded.named_parameters()) | dict(padded.named_buffers())

    def fake(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    with FakeTensorMode():
        state, given = {name: fake(value) for name, value in state.items()}, tuple(map(fake, given))
        with OnTheDevice(device) as seen:
            found = torch.func.functional_call(padded, state, given)
    assert [tuple(values.shape) for values in found] == SHAPES
    assert torch.ops.roiops.select_detections in seen.ops
    assert torch.ops.aten.lift_fresh not in seen.ops


def test_cuda_never_waits_for_the_host(cuda, padded):
    given = inputs(padded, 0, cuda)
    expected = padded.to(cuda)(*given)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = padded(*given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert found[3].min() > 0
    torch.testing.assert_close(found, expected)


def on_a_side_stream(padded, given):
    """The inputs are written late on that stream, so a kernel on any other would read zeros."""
    late, side = [torch.zeros_like(tensor) for tensor in given], torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        for slot, tensor in zip(late, given, strict=True):
            slot.copy_(tensor)
        found = padded(*late)
    side.synchronize()
    return found


def test_cuda_runs_on_a_side_stream(cuda, padded):
    given = inputs(padded, 0, cuda)
    expected = padded.to(cuda)(*given)
    torch.testing.assert_close(on_a_side_stream(padded, given), expected)


def test_cuda_replays_one_graph_on_new_input(cuda, padded):
    static, graph = inputs(padded, 0, cuda), torch.cuda.CUDAGraph()
    first = on_a_side_stream(padded.to(cuda), static)  # cuDNN and cuBLAS set themselves up before the capture
    with torch.cuda.graph(graph):
        found = padded(*static)
    for seed in (1, 2):
        given = inputs(padded, seed, cuda)
        for slot, tensor in zip(static, given, strict=True):
            slot.copy_(tensor)
        graph.replay()
        torch.testing.assert_close(found, padded(*given))
        assert not torch.equal(found[0], first[0])
