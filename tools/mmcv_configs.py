"""Counts the shipped configs of MMDetection and MMRotate that name no part which needs an op that we lack.

Run it as `make mmcv-configs`. It reads the configs, and builds no model.
"""

from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# Every use of mmcv.ops in the two packages that leads to a function that we lack, by the names in a config.
_NEEDS = {
    "carafe": ["carafe", "FPN_CARAFE"],
    "nms_match": ["ScoreHLRSampler"],
    "line_nms": ["CLRHead"],
    "roi_pool": ["RoIPool"],
    "deform_roi_pool": ["DeformRoIPoolPack", "ModulatedDeformRoIPoolPack"],
    "active_rotated_filter": ["S2ARefineHead"],
    "rotated_feature_align": ["FRM"],
    "riroi_align_rotated": ["RiRoIAlignRotated"],
    "min_area_polygons, convex_iou": [
        "RotatedRepPointsHead",
        "OrientedRepPointsHead",
        "SAMRepPointsHead",
        "CFAHead",
    ],
    "nms_quadri, box_iou_quadri": ["nms_quadri", "predict_box_type=qbox"],
    "roi_align with max": ["pool_mode=max"],
}


def _names(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        for key, value in node.items():
            if isinstance(value, str):
                yield value.rpartition(".")[2] if key == "type" else f"{key}={value}"
            yield from _names(value)
    elif isinstance(node, (list, tuple)):
        for value in node:
            yield from _names(value)


def _count(package: str, folder: Path) -> None:
    from tabulate import tabulate

    lacking: Counter[tuple[str, str]] = Counter()
    total, unread = 0, []
    for path in sorted(path for path in folder.rglob("*.py") if "_base_" not in path.parts):
        try:
            config = import_module("mmengine").Config.fromfile(path, import_custom_modules=False).to_dict()
        except Exception as error:  # a config is a program
            unread.append(f"{path.relative_to(folder)} ({type(error).__name__})")
            continue
        if "model" in config:
            total += 1
            names = set(_names([config["model"], config.get("test_evaluator")]))
            if ops := [op for op, parts in _NEEDS.items() if names.intersection(parts)]:
                lacking[", ".join(ops), path.relative_to(folder).parts[0]] += 1
    print(
        f"\n{package}: {total - lacking.total()} of {total} configs with a model need only ops that we serve"
    )
    rows = [(*key, count) for key, count in sorted(lacking.items())]
    print(tabulate(rows, ["Needs", "Folder", "Configs"], tablefmt="github"))
    print(f"{len(unread)} files do not load", *unread, sep="\n  ")


def main() -> None:
    for package in ("mmdet", "mmrotate"):
        if (spec := find_spec(package)) and spec.origin:
            _count(package, Path(spec.origin).parent / ".mim/configs")


if __name__ == "__main__":
    main()
