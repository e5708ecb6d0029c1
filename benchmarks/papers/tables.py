"""The tables, each a list of rows by column name."""

from collections.abc import Mapping
from functools import partial

import torch

from benchmarks.papers.pipeline import Pipeline, Proposals, milliseconds_of, recall
from detector import selective_search
from detector.data import Dataset
from detector.model.compress import compress
from detector.model.rcnn import RCNN

Row = dict[str, str | float]
COUNTS = (10, 50, 100, 300, 1000)


def _first(proposals: Proposals, count: int) -> Proposals:
    return {path: boxes[:count] for path, boxes in proposals.items()}


def _system(name: str, pipeline: Pipeline, proposals: Proposals, milliseconds: float) -> Row:
    return {
        "System": name,
        "Proposals": round(sum(map(len, proposals.values())) / len(proposals)),
        "mAP50": pipeline.map50(proposals),
        "Trunk ms": pipeline.milliseconds("trunk"),
        "Proposals ms": milliseconds,
        "Head ms": pipeline.milliseconds("head"),
    }


def _faster_system(name: str, pipeline: Pipeline) -> Row:
    proposals = pipeline.rpn(300)
    return _system(
        f"{name}, {pipeline.model.config.trunk}", pipeline, proposals, pipeline.milliseconds("rpn")
    )


def _compressed(name: str, pipeline: Pipeline, proposals: Proposals, model: RCNN) -> Row:
    layers = (model.head.fc6, model.head.fc7)
    return {
        "Ranks of fc6, fc7": f"{', '.join(map(str, model.config.head_ranks))}{name}",
        "Parameters": sum(weight.numel() for layer in layers for weight in layer.parameters()),
        "mAP50": pipeline.map50(proposals, model),
        "Head ms": pipeline.milliseconds("head"),
    }


@torch.no_grad()
def measure(models: Mapping[str, RCNN], dataset: Dataset) -> dict[str, list[Row]]:
    """`models` has "fast", "joint", "alternating" and "weaker", on the CPU."""
    paths = [sample.path for sample in dataset.samples]
    selective_search.search_all(paths)
    searched = _first({path: selective_search.search(path) for path in paths}, 2000)
    search_time = milliseconds_of(partial(selective_search.search, cached=False), paths[:3])
    fast, joint = Pipeline(models["fast"], dataset), Pipeline(models["joint"], dataset)
    systems = [
        _system(f"Fast R-CNN, {fast.model.config.trunk}", fast, searched, search_time),
        _faster_system("Faster R-CNN, joint", joint),
        _faster_system("Faster R-CNN, alternating", Pipeline(models["alternating"], dataset)),
        _faster_system("Faster R-CNN, joint", Pipeline(models["weaker"], dataset)),
    ]
    many = joint.rpn(max(COUNTS))
    usual = _first(many, 300)
    sources = {
        "Selective search, all": searched,
        "Selective search, 300": _first(searched, 300),
        "RPN, 300": usual,
        "RPN, 100": _first(many, 100),
        "RPN without objectness, 300": joint.rpn(300, objectness=False),
        "RPN without regression, 300": joint.rpn(300, regression=False),
    }
    width = joint.model.config.head_width
    return {
        "Systems": systems,
        "Recall by number of proposals": [
            {"Source": name, "IoU": str(iou), **{str(n): recall(dataset, boxes, n, iou) for n in COUNTS}}
            for iou in (0.5, 0.7)
            for name, boxes in (("Selective search", searched), ("RPN", many))
        ],
        "mAP50 by the proposals that a head is tested on": [
            {
                "Tested on": name,
                "Trained on selective search": fast.map50(boxes),
                "Trained jointly": joint.map50(boxes),
            }
            for name, boxes in sources.items()
        ],
        "Truncated SVD of the joint model": [
            _compressed("whole", joint, usual, joint.model),
            _compressed(" (default)", joint, usual, compress(joint.model)),
            *(
                _compressed("", joint, usual, compress(joint.model, (width // n, width // n)))
                for n in (8, 32, 128)
            ),
        ],
    }
