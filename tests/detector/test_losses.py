import math
from dataclasses import replace

import pytest
import torch

from detector.model.config import ModelConfig
from detector.model.head import Head, pooled_regions
from detector.model.losses import head_loss, rpn_loss
from detector.model.rpn import RegionProposalNetwork
from roiops import roi_pool

CONFIG, SIZES = ModelConfig(("a",), head_width=4), torch.tensor([[64, 64]])


def test_rpn_loss_follows_the_formula():
    logits = torch.tensor([0.0, math.log(3), math.log(3)])  # probabilities 1/2, 3/4, 3/4
    deltas = torch.tensor([[0.1, 0, 0, 2], [9, 9, 9, 9], [0, 0, -1, 0]])
    losses = rpn_loss(logits, deltas, torch.tensor([2, 0, 1]), torch.zeros(2, 4))
    assert losses["loss_objectness"].item() == pytest.approx(-math.log(1 / 2 * 1 / 4 * 3 / 4) / 3)
    assert losses["loss_rpn_box_reg"].item() == pytest.approx((4.5 * 0.1**2 + 2 - 1 / 18 + 1 - 1 / 18) / 3)


def test_head_loss_follows_the_formula_and_trains_only_the_true_class():
    logits = torch.tensor([[0.5, 0.25, 0.25], [0.1, 0.1, 0.8]]).log()
    deltas = torch.full((2, 2, 4), 7.0)
    deltas[1, 1] = torch.tensor([0.5, 0, 0, 4])
    deltas.requires_grad_()
    losses = head_loss(logits, deltas, torch.tensor([0, 2]), torch.tensor([[0.0, 0, 0, 1]]))
    assert losses["loss_classifier"].item() == pytest.approx(-math.log(0.5 * 0.8) / 2)
    assert losses["loss_box_reg"].item() == pytest.approx((0.5 * 0.5**2 + 3 - 0.5) / 2)
    losses["loss_box_reg"].backward()
    assert deltas.grad.nonzero().tolist() == [[1, 1, 0], [1, 1, 3]]


def test_no_samples_give_zero_loss():
    none, wanted = torch.zeros(0, dtype=torch.int64), torch.zeros(0, 4)
    losses = rpn_loss(torch.zeros(0), wanted, none, wanted)
    losses |= head_loss(torch.zeros(0, 3), torch.zeros(0, 2, 4), none, wanted)
    assert [loss.item() for loss in losses.values()] == [0, 0, 0, 0]


def test_rpn_loss_pairs_each_image_with_its_own_truth():
    anchors = torch.tensor([[0.0, 0, 10, 10], [20, 0, 40, 10]])
    targets = [
        {"boxes": torch.tensor([box]), "labels": torch.tensor([1])}
        for box in ([30.0, 0, 50, 10], [0.0, -5, 10, 15])
    ]
    logits = torch.tensor([[-50.0, 50], [50, -50]])
    deltas = torch.ones(2, 2, 4)
    deltas[0, 1] = torch.tensor([0.5, 0, 0, 0])
    deltas[1, 0] = torch.tensor([0, 0, 0, math.log(2)])
    losses = RegionProposalNetwork.losses(anchors, logits, deltas, SIZES.expand(2, 2), targets, CONFIG)
    assert sum(losses.values()).item() == pytest.approx(0, abs=1e-6)


@torch.no_grad()
def test_head_decodes_the_deltas_that_it_is_trained_towards():
    config = replace(CONFIG, pooler="align", head_samples=4, head_foreground=0.25, head_iou=(0.0, 0.4))
    head, features = Head(2, 16, config), torch.zeros(1, 2, 4, 4)
    proposal, truth = torch.tensor([[0.0, 10, 20, 20]]), torch.tensor([[2.0, 5, 22, 25]])
    head.deltas.weight.zero_()
    head.deltas.bias[:] = torch.tensor([1, 0, 0, 5 * math.log(2)])
    torch.manual_seed(0)  # so that one of the proposal's copies is sampled, and not the true box
    target = {"boxes": truth, "labels": torch.tensor([1])}
    assert head.losses(features, [proposal.repeat(99, 1)], [target], config)["loss_box_reg"] < 1e-6
    torch.testing.assert_close(
        head.detect(features, SIZES, proposal[None], torch.tensor([1]), config).boxes[0, :1], truth
    )


def test_pooled_regions_are_the_cells_that_pooling_reads():
    corners = torch.randint(0, 300, (200, 2, 2), generator=torch.Generator().manual_seed(0))
    rois = corners.sort(dim=1).values.flatten(1).float()
    y, x = torch.meshgrid(torch.arange(20.0), torch.arange(20.0), indexing="ij")
    cells = roi_pool(torch.stack([-x, -y, x, y])[None], [rois], 1, 1 / 16).flatten(1).abs()
    assert torch.equal(pooled_regions(rois, 16), cells * 16 + torch.tensor([-8, -8, 8, 8]))
