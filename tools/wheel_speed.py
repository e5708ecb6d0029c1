"""Times a few CPU ops in the installed roiops and in this checkout's build, by turns."""

import multiprocessing
import sys
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
ROUNDS = 10


def _seconds(threads: int) -> dict[str, float]:
    import torch

    import roiops

    torch.set_num_threads(threads)
    torch.manual_seed(0)
    features, scores = torch.randn(1, 256, 38, 50), torch.rand(6000)
    corners, sides, angles = torch.rand(6000, 2) * 500, torch.rand(6000, 2) * 200, torch.rand(6000, 1) * 180
    boxes, rotated = torch.cat([corners, corners + sides], 1), torch.cat([corners, sides, angles], 1)[:500]
    offsets, weight = torch.randn(1, 18, 36, 48), torch.randn(16, 256, 3, 3)
    calls = {
        "roi_align": lambda: roiops.roi_align(features, [boxes[:300]], 7, 1 / 16),
        "roi_pool": lambda: roiops.roi_pool(features, [boxes[:300]], 7, 1 / 16),
        "nms": lambda: roiops.nms(boxes, scores, 0.7),
        "box_iou_rotated": lambda: roiops.box_iou_rotated(rotated, rotated),
        "deform_conv2d": lambda: roiops.deform_conv2d(features, offsets, weight),
    }
    return {name: min(timeit.repeat(call, number=1, repeat=10)) for name, call in calls.items()}


def _prefer_the_checkout() -> None:
    sys.path.insert(0, str(CHECKOUT))


def main() -> None:
    if not any(CHECKOUT.glob("roiops/_core.cpython-{}{}-*.so".format(*sys.version_info))):
        sys.exit("there is no local build for this Python to compare with: run `make setup`")
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as wheel, ProcessPoolExecutor(1, spawn, _prefer_the_checkout) as local:
        print(f"{'op':16}{'threads':>8}{'wheel, ms':>11}{'local, ms':>11}{'ratio':>7}")
        for threads in (1, 2):
            rounds = [
                [each.submit(_seconds, threads).result() for each in (wheel, local)] for _ in range(ROUNDS)
            ]
            for name in rounds[0][0]:
                first, second = (1000 * min(pair[side][name] for pair in rounds) for side in (0, 1))
                print(f"{name:16}{threads:8}{first:11.3f}{second:11.3f}{first / second:7.2f}")


if __name__ == "__main__":
    main()
