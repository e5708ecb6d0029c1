"""The papers' tables, on untrained models and one small image."""

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.papers.__main__ import markdown
from benchmarks.papers.pipeline import Pipeline, recall
from benchmarks.papers.tables import measure
from detector import selective_search
from detector.data import Dataset, Sample
from detector.evaluate import evaluate
from detector.model.config import ModelConfig
from detector.model.rcnn import build_model

TRUTH = np.float32([[8, 8, 40, 40], [50, 20, 82, 52], [0, 0, 9, 9]])
SEARCHED = torch.tensor([[8.0, 8, 40, 28], [0, 0, 96, 64], [50, 20, 82, 52]])


@pytest.fixture
def dataset(tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(64, 96, 3), dtype=np.uint8)).save(
        tmp_path / "a.png"
    )
    return Dataset(
        [Sample(tmp_path / "a.png", (64, 96), TRUTH, ("cell",) * 3, np.array([False, False, True]))]
    )


def model(has_rpn=True):
    torch.manual_seed(0)
    config = ModelConfig(("cell",), has_rpn=has_rpn, trunk="test_resnet", min_size=96, anchor_sizes=(48.0,))
    return build_model(config).eval()


@pytest.mark.parametrize(
    ("count", "iou", "expected"), [(1, 0.5, 0.5), (3, 0.5, 1), (3, 0.7, 0.5), (2, 0.7, 0)]
)
def test_recall_counts_the_first_proposals_and_leaves_out_ignored_boxes(dataset, count, iou, expected):
    assert recall(dataset, {dataset.samples[0].path: SEARCHED}, count, iou) == expected


@torch.no_grad()
def test_the_stages_together_score_as_the_model_does(dataset):
    pipeline = Pipeline(model(), dataset)
    assert pipeline.map50(pipeline.rpn(300)) == evaluate(pipeline.model, dataset).map50 > 0


def test_every_table_is_filled(dataset, monkeypatch):
    monkeypatch.setattr(selective_search, "search", lambda path, cached=True: SEARCHED)
    models = {"fast": model(has_rpn=False), **dict.fromkeys(["joint", "alternating", "weaker"], model())}
    tables = measure(models, dataset)
    assert [len(rows) for rows in tables.values()] == [4, 4, 6, 5]
    printed = markdown("Recall", tables["Recall by number of proposals"])
    assert "| Selective search | 0.7 | 0.500 |" in " ".join(printed.split())
