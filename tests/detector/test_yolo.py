import shutil

import numpy as np
import pytest
from PIL import Image

from detector.data import read_split, read_training_data
from detector.errors import DetectorError

ROW = "0 0.5 0.5 0.5 0.25"
BOX = [20, 15, 60, 25]


def add(root, image, label, text=ROW, **options):
    (root / image).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (80, 40)).save(root / image, **options)
    if label:
        (root / label).parent.mkdir(parents=True, exist_ok=True)
        (root / label).write_bytes(text.encode())


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "pets"
    for split in ("train", "valid"):
        add(root, f"{split}/images/a.b.JPG", f"{split}/labels/a.b.txt")
    (root / "data.yaml").write_text("train: train/images\nval: valid/images\nnames: [cat, dog]")
    return root


@pytest.mark.parametrize(
    "places",
    [
        "train: ../train/images\nval: ../valid/images\ntest: ../test/images",
        "path: /gone/pets\ntrain: train/images\nval: valid/images\ntest:",
        "path: ../datasets/pets\ntrain: [train/images]\nval:\n- valid/images/",
        "train: C:\\Users\\me\\pets\\train\\images\nval: /content/pets/valid/images",
        "train: train\nvalidation: valid",
        "train: train.txt\nval: valid/images",
        "train: [train/images/a.b.JPG]\nval: valid/images",
        "nc: 1",
    ],
)
@pytest.mark.parametrize("given", ["", "data.yaml"])
def test_ways_to_name_the_splits(root, places, given):
    if "train.txt" in places:
        (root / "train.txt").write_text("./train/images/a.b.JPG\n\n/gone/train/images/a.b.JPG\n")
    (root / "data.yaml").write_text(f"{places}\nnames: [cat]\ndownload: touch {root}/ran", "utf-8-sig")
    for dataset, folder in zip(read_training_data(root / given), ("train", "valid"), strict=True):
        (sample,) = dataset.samples
        assert (sample.path, sample.boxes.tolist()) == (root / folder / "images/a.b.JPG", [BOX])
    assert read_split(root / given).split == "val"
    assert not (root / "ran").exists()


@pytest.mark.parametrize("names", ["[no, 007, 1.10]", "{2: 1.10, 0: no, '1': 007}"])
def test_rows_and_names(root, names):
    (root / "data.yaml").write_text(f"train: train/images\nnames: {names}")
    text = "\ufeff0\t0.5  0.5 0.5 0.25 \r\n\r\n1.0 .25 .375 .75 .375 .5 .625\r\n"
    text += "2 0,5 0,5 0,5 0,25 0.9\r\n0 1 .5 .5 2"
    add(root, "train/images/a.b.JPG", "train/labels/a.b.txt", text)
    add(root, "train/images/bare.png", "train/labels/classes.txt", "cat")
    (root / "train/labels/lost.txt").write_text(ROW)
    dataset = read_split(root, "train")
    full, bare = dataset.samples
    assert (full.names, bare.names) == (("no", "007", "1.10", "no"), ())
    assert full.boxes.tolist() == [BOX, BOX, BOX, [60, 0, 80, 40]]
    notes = "\n".join(dataset.notes)
    assert f"as background: {bare.path}" in notes and "lost.txt" in notes and "classes.txt" not in notes


def test_keypoints_are_not_a_polygon_and_shares_are_of_the_upright_image(root):
    (root / "data.yaml").write_text("train: train/images\nnames: [cat]\nkpt_shape: [2, 3]")
    exif = Image.Exif()
    exif[0x0112] = 6
    add(root, "train/images/a.b.JPG", "train/labels/a.b.txt", f"{ROW} .1 .1 2 .9 .9 2", exif=exif)
    assert read_split(root, "train").samples[0].boxes.tolist() == [[10, 30, 30, 50]]


@pytest.mark.parametrize(
    ("image", "label", "classes"),
    [
        ("a.png", "a.txt", "classes.txt"),
        ("images/a.png", "labels/a.txt", "labels/classes.txt"),
        ("obj_train_data/a.png", "obj_train_data/a.txt", "obj.names"),
    ],
)
def test_exports_with_no_yaml(tmp_path, image, label, classes):
    add(tmp_path, image, label)
    (tmp_path / classes).write_text("big cat\n")
    if classes == "obj.names":
        (tmp_path / "train.txt").write_text(f"data/{image}")
    (sample,) = read_training_data(tmp_path)[0].samples
    assert (sample.names, sample.boxes.tolist()) == (("big cat",), [BOX])


def test_an_image_is_the_same_under_an_absolute_and_a_relative_path(root, monkeypatch):
    monkeypatch.chdir(root)
    (root / "val.txt").write_text(str(root / "train/images/a.b.JPG"))
    (root / "data.yaml").write_text("train: train/images\nval: val.txt\nnames: [cat]")
    assert read_training_data(".")[1] is None
    assert read_split(".", "val").held_out is False


@pytest.mark.parametrize(
    "row",
    [
        ".5 .5 .4 .2 .866 .5",
        ".5 .5 .2 .2 .45 .45 2 .55 .55 2",
        ".5 .5 .2 .2 .45 .45 1 .55 .55 1",
        ".5 .5 .2 .2 .45 .45 2",
        ".5 .5 .2 .2 .45 .45 .55 .45 .5 .5 .46 .55 .54 .55",
        ".5 .4 .5 .4 .4 .3 .6 .3 .52 .42 .42 .5 .58 .5",
        ".5 .5 .2 .2" + " -1" * 10,
        ".5 .5 .2 .2" + " 0" * 6,
    ],
)
def test_a_box_and_more_is_no_polygon(root, row):
    (root / "train/labels/a.b.txt").write_text(f"0 {row}")
    with pytest.raises(DetectorError, match="line 1 is a box followed by keypoints"):
        read_split(root, "train")


@pytest.mark.parametrize("kind", ["rotated boxes", "polygons", "faces"])
def test_a_folders_long_rows_are_judged_together(root, kind):
    random = np.random.default_rng(0)
    face = np.array([-0.5 - 0.4j, 0.5 - 0.4j, 0.1j, -0.4 + 0.5j, 0.4 + 0.5j])
    for _ in range(10):
        rows = []
        for x, y, w, h, angle in random.uniform([0.3, 0.3, 0.05, 0.05, 0], [0.7, 0.7, 0.3, 0.3, 7], (8, 5)):
            ring = np.exp(2j * np.pi * np.arange(12) / 12) * random.uniform(0.5, 1, 12)
            shape = {"rotated boxes": 1j ** np.arange(4) * (1 + 1j), "polygons": ring, "faces": face}[kind]
            points = (shape.real * w + 1j * shape.imag * h) / 2 * np.exp(1j * angle * (kind != "faces"))
            rows.append([0, *[x, y, w, h] * (kind == "faces"), *(points + x + 1j * y).view(float)])
        np.savetxt(root / "train/labels/a.b.txt", rows)
        if kind == "faces":
            with pytest.raises(DetectorError, match="keypoints"):
                read_split(root, "train")
        else:
            lefts = read_split(root, "train").samples[0].boxes[:, 0]
            np.testing.assert_allclose(lefts, 80 * np.array(rows)[:, 1::2].min(1), rtol=1e-5)


@pytest.mark.parametrize("count", [2, 20])
def test_masks_in_several_parts_are_polygons_though_their_outlines_cross(root, count):
    rows = []
    for points in range(5, 5 + count):
        ring = 0.05 * np.exp(2j * np.pi * np.arange(points) / points)
        outline = np.concatenate([ring + 0.55 + 0.5j, ring + 0.4 - points / 200 + 0.5j])
        rows.append(" ".join(map(str, [0, *outline.view(float)])))
    (root / "train/labels/a.b.txt").write_text("\n".join(rows))
    np.testing.assert_allclose(read_split(root, "train").samples[0].boxes[:, 2], [48] * count, rtol=1e-5)


def test_poses_of_two_lengths_are_no_polygons(root):
    face = "0 .5 .4 .5 .4 .4 .3 .6 .3 .52 .42 .42 .5 .58 .5"
    (root / "train/labels/a.b.txt").write_text(f"{face}\n{face} .5 .55\n" * 3)
    with pytest.raises(DetectorError, match="keypoints"):
        read_split(root, "train")


@pytest.mark.parametrize("names", ["cat\n\ndog", "cat,,dog"])
def test_an_empty_class_name_is_refused(tmp_path, names):
    add(tmp_path, "a.png", "a.txt")
    (tmp_path / "classes.txt").write_text(names)
    with pytest.raises(DetectorError, match=r"classes\.txt: class 1 is empty"):
        read_split(tmp_path)


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(30))


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("train/labels/a.b.txt", "0 40 20 40 10", "line 1 has 40, which looks like pixels"),
        ("train/labels/a.b.txt", f"{ROW}\n2 .5 .5 .1 .1", "line 2 has class 2"),
        ("train/labels/a.b.txt", "0 .5 .5 nan .1", "line 1 needs"),
        ("train/labels/a.b.txt", "0 .5 .5", "line 1 needs"),
        ("train/labels/a.b.txt", "0 .5 .5 .4 .2 90", "ends in 90, which is no score"),
        ("train/labels/a.b.txt", "0 .5 .5 .4 .2 -.3", "ends in -0.3, which is no score"),
        ("data.yaml", "train: train/images", "needs 'names'"),
        ("data.yaml", "names: [a", "cannot read the YAML"),
        ("data.yaml", "names:\n" + "- " * 5000, "cannot read the YAML"),
        ("data.yaml", f"{LAUGHS}names: *a30", "needs a whole number and a name"),
        ("data.yaml", f"{LAUGHS}names: [a]\ntrain: *a30", "must be a path"),
        ("data.yaml", "names: [a]\n" + "#" * 2**20, "over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_faults_are_named(root, file, text, message):
    (root / file).write_text(text)
    with pytest.raises(DetectorError, match=f"{file}: .*{message}"):
        read_training_data(root)


def test_a_missing_labels_folder_is_not_a_split_of_backgrounds(root):
    shutil.rmtree(root / "valid/labels")
    with pytest.raises(DetectorError, match="valid/labels: no such folder"):
        read_training_data(root)
