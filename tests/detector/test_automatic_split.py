"""What an automatic split keeps together, and runs that release 0.1.0 began on a split of its own."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from detector.data import read_split, read_training_data
from detector.data.fingerprints import fingerprints
from detector.errors import DetectorError
from detector.migrations.runs import read_as_begun

STORED = Path(__file__).parent / "version_1"


def frame(root, name, scene, shift=0, row="0 .5 .5 .2 .2"):
    """A view of a smooth random scene, with noise of its own."""
    coarse = np.random.default_rng(scene).integers(30, 220, (8, 12), np.uint8)
    view = np.array(Image.fromarray(coarse).resize((144, 96), Image.Resampling.BICUBIC))[
        :, shift : shift + 120
    ]
    noise = np.random.default_rng(list(name.encode())).normal(0, 4, view.shape)
    Image.fromarray((view + noise).clip(0, 255).astype(np.uint8)).save(root / f"{name}.jpg")
    (root / f"{name}.txt").write_text(row)


def stems(dataset):
    return {sample.path.stem for sample in dataset.samples}


@pytest.mark.parametrize("clips", [2, 6])
@pytest.mark.parametrize("camera", ["pans", "stands"])
def test_the_frames_of_a_clip_stay_together(tmp_path, clips, camera):
    scenes = {f"f{i}": i // 8 if camera == "pans" else i % clips for i in range(8 * clips)}
    for i, (name, scene) in enumerate(scenes.items()):
        frame(tmp_path, name, scene, 3 * (i % 8) if camera == "pans" else 0)
    train, val = ({scenes[name] for name in stems(dataset)} for dataset in read_training_data(tmp_path))
    assert val and len(train) >= len(val) and not train & val


def test_a_single_clip_is_not_called_held_out(tmp_path):
    for i in range(10):
        frame(tmp_path, f"f{i}", 0)
    dataset = read_split(tmp_path, None, fingerprints(read_training_data(tmp_path)[0].samples))
    assert dataset.held_out is False and "near-duplicates" in "".join(dataset.notes)


def test_a_fixed_camera_with_other_objects_each_time_is_split(tmp_path):
    for i in range(9):
        frame(tmp_path, f"f{i}", 0, row=f"0 {0.2 + i % 3 * 0.3} {0.2 + i // 3 * 0.3} .1 .1")
    assert read_split(tmp_path, None, fingerprints(read_training_data(tmp_path)[0].samples)).held_out


def test_a_class_that_hashes_only_into_val_is_trained(tmp_path):
    for i in range(30):
        frame(tmp_path, f"p{i}", i)
    held = sorted(stems(read_split(tmp_path)))
    for name, label in zip(held, "122", strict=False):
        (tmp_path / f"{name}.txt").write_text(f"{label} .5 .5 .2 .2")
    train, val = read_training_data(tmp_path)
    assert (train.classes, val.classes) == (("0", "1", "2"), ("0", "2"))
    assert len(stems(val)) == len(held) - 2


def test_an_old_run_keeps_its_images_and_its_classes(tmp_path):
    for i in range(12):
        frame(tmp_path, f"p{i}", i // 2, row=f"{i % 2} .5 .5 .2 .2")
    begun = read_split(tmp_path, "all").samples[::3]
    train, val = read_as_begun(tmp_path, None, fingerprints(begun), ["0"])
    assert [sample.path for sample in train.samples] == [sample.path for sample in begun]
    assert (train.classes, len(val.samples)) == (("0",), 8)
    assert [s.ignored[0] for s in train.samples] == [s.names == ("1",) for s in begun]
    begun[0].path.with_suffix(".txt").write_text("0 .4 .4 .2 .2")
    with pytest.raises(DetectorError, match="have changed"):
        read_as_begun(tmp_path, None, fingerprints(begun), ["0"])


def test_an_old_checkpoint_resumes_with_another_split_and_corrected_boxes(rcnn, tmp_path):
    data = Path(shutil.copytree(STORED / "scenes", tmp_path / "scenes"))
    shutil.rmtree(data / "ImageSets")
    # Release 0.1.0 passed over this attribute, so it read the boxes that the checkpoint knows.
    turned = "<attributes><attribute><name>rotation</name><value>20</value></attribute></attributes></object>"
    labels = data / "Annotations/train_0000.xml"
    labels.write_text(labels.read_text().replace("</object>", turned))
    for name in ("checkpoint.safetensors", "losses.csv"):
        shutil.copy(STORED / name, tmp_path)
    status, _, notes = rcnn("train", data, "--out", tmp_path, "--resume", "--device", "cpu")
    assert status == 0 and "corrected boxes in 1 image" in notes and "5 images in 'train'" in notes
