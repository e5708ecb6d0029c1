"""A linear probe: a linear classifier on the features of a frozen ImageNet network.

A head that starts from nothing soon learns where objects are, but needs many examples to tell many classes
apart, and fine-tuning on a few erases what the backbone knew of them. The probe is a second opinion on the
class from a small network that is never trained. A linear layer commutes with average pooling, so it is
applied to every cell, and a RoI's logits are the mean of those maps over it, as in R-FCN (arXiv 1605.06409).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from detector.model.transforms import normalise
from detector.model.trunk import Trunk
from roiops import roi_align

COARSEST = 32  # the stride of its last stage
DOUBT = 0.4  # the power of the likeliest class's probability in its score
SAMPLES = 5  # points that are averaged along each side of a RoI


class Probe(Trunk):
    """A frozen backbone whose merged map has one channel for each class."""

    def __init__(self, name: str, pretrained: bool, classes: int) -> None:
        super().__init__(name, pretrained, (8, 16, COARSEST), classes, project=True)
        self.requires_grad_(False).eval()

    def view(self, batch: Tensor, sizes: Tensor, zoom: int) -> Tensor:
        """Its input for a padded batch of the detector's, padded to `COARSEST` pixels and enlarged."""
        images = normalise(batch, sizes, self.mean, self.std, COARSEST)
        return F.interpolate(images, scale_factor=zoom, mode="bilinear") if zoom > 1 else images

    @torch.no_grad()
    def set_classifier(self, weight: Tensor, bias: Tensor) -> None:
        """Make the merged map the logits of a classifier `[K, C]` on the channels of `stacked`."""
        weights = weight.split([lateral.in_channels for lateral in self.laterals], dim=1)
        for lateral, part in zip(self.laterals, weights, strict=True):
            lateral.load_state_dict({"weight": part[:, :, None, None], "bias": bias / len(weights)})

    def stacked(self, images: Tensor) -> Tensor:
        """The stages at the finest one's stride, with the channels of the coarsest first."""
        return self.merge(images, self.maps(images), lambda coarse, fine: torch.cat([coarse, fine], dim=1))


def roi_means(features: Tensor, rois: Tensor, stride: float) -> Tensor:
    """The mean `[R, C]` of a map over each of `rois` `[R, 5]`."""
    return roi_align(features, rois, 1, 1 / stride, SAMPLES, aligned=True).flatten(1).float()


def blend(head_logits: Tensor, probe_logits: Tensor, head_weight: float | Tensor) -> Tensor:
    """Logits `[R, K]` of an object's class, from the head's `[R, K + 1]` and the probe's `[R, K]`."""
    return head_weight * head_logits[:, 1:] + probe_logits


def shared_out(objectness: Tensor, logits: Tensor) -> Tensor:
    """Scores `[R, K]` from the probability `[R, 1]` of an object and the logits `[R, K]` of its class.

    Doubt about the class lowers a score less than doubt about the object. Unfamiliar photos mostly add to
    the first, and their objects should still be counted.
    """
    classes = logits.softmax(dim=1)
    return objectness * classes * classes.amax(dim=1, keepdim=True) ** (DOUBT - 1)
