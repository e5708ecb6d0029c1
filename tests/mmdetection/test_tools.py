"""The shipped `train.py` and `test.py`, unchanged, with only the link."""

import json
import os

import pytest
from mmdet.datasets import CocoDataset
from PIL import Image, ImageDraw

from tests.mmdetection.helpers import needs_mmrotate, python, shipped
from tests.mmdetection.models import CONFIGS, small_config


def write_scenes(folder):
    """Four images of a box each, labelled as COCO and as DOTA."""
    classes = [{"id": number, "name": name} for number, name in enumerate(CocoDataset.METAINFO["classes"], 1)]
    coco = {"images": [], "annotations": [], "categories": classes}
    (folder / "labels").mkdir()
    for index in range(4):
        left, right = 10 + 8 * index, 70 + 8 * index
        image, corners = Image.new("RGB", (128, 128)), [left, 20, right, 20, right, 90, left, 90]
        ImageDraw.Draw(image).polygon(corners, "red")
        image.save(folder / f"{index}.png")
        (folder / "labels" / f"{index}.txt").write_text(f"{' '.join(map(str, corners))} plane 0\n")
        coco["images"].append({"id": index, "file_name": f"{index}.png", "width": 128, "height": 128})
        shape = {"bbox": [left, 20, 60, 70], "area": 4200, "segmentation": [corners], "iscrowd": 0}
        coco["annotations"].append({"id": index + 1, "image_id": index, "category_id": 1, **shape})
    (folder / "coco.json").write_text(json.dumps({"info": {}, **coco}))


@pytest.mark.parametrize(
    ("name", "metric"),
    [("mask_rcnn", "coco/segm_mAP"), pytest.param("oriented_rcnn", "dota/mAP", marks=needs_mmrotate)],
)
def test_train_then_test(tmp_path, name, metric):
    """Data loaders, and MMRotate's scoring, spawn processes."""
    package, config = CONFIGS[name][0], small_config(name)
    write_scenes(tmp_path)
    labels, images = ("coco.json", "img") if package == "mmdet" else ("labels", "img_path")
    for loader in (config.train_dataloader, config.test_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.update(data_root=str(tmp_path), ann_file=labels, data_prefix={images: ""})
        next(step for step in loader.dataset.pipeline if "scale" in step).scale = (128, 128)
    if package == "mmdet":
        config.test_evaluator.ann_file = str(tmp_path / labels)
        config.train_dataloader.num_workers, config.env_cfg.mp_cfg.mp_start_method = 1, "spawn"
    config.update(val_cfg=None, val_dataloader=None, val_evaluator=None, work_dir=str(tmp_path / "run"))
    config.train_cfg.max_epochs = config.default_hooks.checkpoint.interval = 1
    config.dump(path := str(tmp_path / "config.py"))
    python(shipped(package, "tools/train.py"), path)
    # The original mmengine puts objects in its checkpoints that torch no longer loads by default.
    loading = {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"} if os.environ["ROIOPS_MMCV"] == "openmmlab" else {}
    report = python(shipped(package, "tools/test.py"), path, tmp_path / "run/epoch_1.pth", **loading)
    assert f"{metric}: " in report
