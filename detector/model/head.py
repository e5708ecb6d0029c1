"""The two-branch head of Fast R-CNN."""

import torch
from torch import Tensor, nn

from detector.model.losses import head_loss, iou_loss
from detector.model.targets import Examples
from roiops import decode_boxes, encode_boxes

DELTA_WEIGHTS = (10.0, 10.0, 5.0, 5.0)


class Head(nn.Module):
    """Two fully connected layers, then class logits and four deltas per class."""

    def __init__(
        self, inputs: int, width: int, classes: int, ranks: tuple[int, ...] = (), dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.fc6 = linear_layer(inputs, width, *ranks[:1])
        self.fc7 = linear_layer(width, width, *ranks[1:])
        self.dropout = nn.Dropout(dropout)
        self.classes = nn.Linear(width, classes + 1)
        self.deltas = nn.Linear(width, 4 * classes)
        for layer, std in ((self.classes, 0.01), (self.deltas, 0.001)):
            nn.init.normal_(layer.weight, std=std)
            nn.init.zeros_(layer.bias)

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Logits `[R, K + 1]` and deltas `[R, K, 4]` for pooled features `[R, C, P, P]`."""
        hidden = self.dropout(self.fc6(pooled.flatten(1)).relu())
        hidden = self.dropout(self.fc7(hidden).relu())
        return self.classes(hidden).float(), self.deltas(hidden).float().unflatten(1, (-1, 4))

    @staticmethod
    def loss(
        regions: Tensor, logits: Tensor, deltas: Tensor, examples: list[Examples], by_iou: bool = False
    ) -> dict[str, Tensor]:
        """The loss of `forward`'s output on the sampled RoIs, which pooled `regions` `[R, 4]`."""
        labels, truth = torch.cat([e.labels for e in examples]), torch.cat([e.truth for e in examples])
        objects = labels > 0
        losses = head_loss(logits, deltas, labels, encode_boxes(truth, regions[objects], DELTA_WEIGHTS))
        if by_iou:
            boxes = decode_boxes(deltas[objects, labels[objects] - 1], regions[objects], DELTA_WEIGHTS)
            losses["loss_box_reg"] = iou_loss(boxes, truth)
        return losses

    @staticmethod
    def refine(regions: Tensor, logits: Tensor, deltas: Tensor) -> Tensor:
        """Each RoI's box `[R, 4]` for its likeliest class of object."""
        best = logits[:, 1:].argmax(dim=1)[:, None, None].expand(-1, 1, 4)
        return decode_boxes(deltas.gather(1, best)[:, 0], regions, DELTA_WEIGHTS)

    @staticmethod
    def decode(regions: Tensor, deltas: Tensor) -> Tensor:
        """Each RoI's box for each class of object, `[R, K, 4]`."""
        return decode_boxes(deltas, regions, DELTA_WEIGHTS)


def linear_layer(inputs: int, outputs: int, rank: int | None = None) -> nn.Module:
    """A fully connected layer or, given a rank, its two factors."""
    if rank is None:
        return nn.Linear(inputs, outputs)
    return nn.Sequential(nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs))


def pooled_regions(rois: Tensor, stride: int) -> Tensor:
    """The part of the image whose cells RoI max pooling reads, for each of `rois` `[R, 4]`.

    Pooling rounds a RoI to whole cells, so the head cannot tell where within them the RoI lay. Deltas
    from the RoI itself would carry up to half a stride of noise; deltas from the cells carry none.
    """
    cells = (rois / stride + 0.5).floor()
    return torch.cat([cells[:, :2] - 0.5, cells[:, 2:] + 0.5], dim=1) * stride
