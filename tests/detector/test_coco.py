import json

import pytest
from PIL import Image

from detector.data import read_split, read_training_data
from detector.errors import DetectorError

CATS = [{"id": 0, "name": "cat"}, {"id": 17, "name": " dog "}]


def photo(path, size=(60, 40), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size).save(path, **options)


def box(image=1, category=17, bbox=(1, 2, 10, 20), **more):
    return {"image_id": image, "category_id": category, "bbox": bbox, **more}


def write(path, images, annotations, categories=CATS):
    """`images` holds file names, which get ids from 1, or whole records."""
    records = [i if isinstance(i, dict) else {"id": n, "file_name": i} for n, i in enumerate(images, 1)]
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {"images": records, "annotations": annotations, "categories": categories}
    path.write_text(json.dumps(content), "utf-8-sig")
    return path


def test_boxes_ids_and_crowds(tmp_path):
    for name in ("a.jpg", "bare.png", "unlisted.png"):
        photo(tmp_path / name)
    annotations = [
        box("1", "17", ["1.5", 2, 100, 8], area=33),
        box(category=0, iscrowd=1, segmentation={"counts": "x"}),
        box(bbox=[], segmentation=[[3, 4, 9, 4, 5, 7]]),
        box(bbox=[5, 5, 0, 9]),
        box(image=99),
    ]
    dataset = read_split(write(tmp_path / "result.json", ["a.jpg", "bare.png"], annotations), "all")
    a, bare = dataset.samples
    assert a.boxes.tolist() == [[1.5, 2, 60, 10], [1, 2, 11, 22], [3, 4, 9, 7]]
    assert (a.names, a.ignored.tolist(), a.crowd.tolist()) == (("dog", "cat", "dog"), [0, 1, 0], [0, 1, 0])
    assert (a.areas[0], bare.names, dataset.category_ids) == (33, (), {"cat": 0, "dog": 17})
    for part in ("1 empty box", "1 annotation of image id 99", f"no annotation: {tmp_path}/unlisted.png"):
        assert part in "\n".join(dataset.notes)


def test_a_download_as_it_comes(tmp_path):
    folder = tmp_path / "annotations"
    names = [f"{i:012}.jpg" for i in range(10)]
    for name in names:
        photo(tmp_path / "val2017" / name)
    write(folder / "instances_val2017.json", names, [box()])
    write(folder / "instances_train2017.json", ["absent.jpg"], [box()])
    write(folder / "person_keypoints_val2017.json", names, [box(2)])
    write(folder / "poses_val.json", names, [box(2)], [{"id": 17, "name": "dog", "keypoints": ["nose"]}])
    write(folder / "words_val.json", names, [{"image_id": 1, "caption": "a dog"}])
    write(folder / "image_info_test2017.json", ["absent.jpg"], [])
    for data in (tmp_path, folder, folder / "instances_val2017.json"):
        assert [len(sample.names) for sample in read_split(data, "val").samples] == [1] + [0] * 9
    assert len(read_split(folder / "instances_val2017.json").samples) == 10
    train, held_out = read_training_data(tmp_path)
    assert sorted(sample.path.name for sample in [*train.samples, *held_out.samples]) == names
    assert [s.path for s in read_split(tmp_path).samples] == [s.path for s in held_out.samples]
    assert "no train2017 folder" in "\n".join(train.notes)


def test_a_roboflow_export(tmp_path):
    categories = [{"id": 0, "name": "dog", "supercategory": "none"}, {"id": 1, "name": "dog"}]
    for count, split in enumerate(("train", "valid", "test"), 1):
        photo(tmp_path / split / "a.jpg")
        write(
            tmp_path / split / "_annotations.coco.json",
            ["a.jpg"],
            [box(category=1, bbox=(i, 2, 9, 9)) for i in range(count)],
            categories,
        )
    train, val = read_training_data(tmp_path)
    found = [
        (d.samples[0].path.parent.name, len(d.samples[0].names)) for d in (train, val, read_split(tmp_path))
    ]
    assert found == [("train", 1), ("valid", 2), ("test", 3)]
    assert (train.category_ids, train.notes) == ({"dog": 1}, [])
    (tmp_path / "valid/a.jpg").unlink()
    with pytest.raises(DetectorError, match=r"valid/a\.jpg: no such image"):
        read_training_data(tmp_path)


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        ("day1/a.jpg", "images/day1/a.jpg"),
        ("day1\\a.jpg", "images/day1/a.jpg"),
        ("/data/upload/3/a%20b.jpg", "images/a b.jpg"),
        ("C:\\old\\e\u0301.JPG", "images/default/é.jpg"),
    ],
)
def test_file_names(tmp_path, written, stored):
    photo(tmp_path / stored)
    photo(tmp_path / "images/day2/a.jpg")
    write(tmp_path / "annotations/instances_default.json", [written], [box()])
    assert [sample.path for sample in read_split(tmp_path, "all").samples] == [tmp_path / stored]


def test_a_file_listed_twice_and_a_class_named_twice_are_merged(tmp_path):
    photo(tmp_path / "a.jpg")
    annotations = [box(1), box(2), box(2, 5)]
    write(tmp_path / "a.json", ["a.jpg", "a.jpg"], annotations, [*CATS, {"id": 5, "name": "dog"}])
    dataset = read_split(tmp_path, "all")
    assert [sample.names for sample in dataset.samples] == [("dog",)]
    assert "2 categories named 'dog'" in "\n".join(dataset.notes)


@pytest.mark.parametrize(("size", "expected"), [((60, 40), [18, 1, 38, 11]), ((40, 60), [1, 2, 11, 22])])
def test_the_declared_size_tells_whether_boxes_turn_with_the_image(tmp_path, size, expected):
    exif = Image.Exif()
    exif[0x0112] = 6
    photo(tmp_path / "a.jpg", exif=exif)
    write(
        tmp_path / "a.json", [{"id": 1, "file_name": "a.jpg", "width": size[0], "height": size[1]}], [box()]
    )
    assert read_split(tmp_path, "all").samples[0].boxes.tolist() == [expected]


SAME_ID = [{"id": 1, "file_name": "a.jpg"}, {"id": 1, "file_name": "b.jpg"}]


@pytest.mark.parametrize(
    ("images", "annotation", "message"),
    [
        (SAME_ID, box(), "shares image id 1 with b.jpg"),
        (["a.jpg"], box(category=3), "category_id 3"),
        (["a.jpg"], box(bbox=[1, 2, 3]), "needs a bbox"),
        (["a.jpg"], box(bbox=[1, 2, 3, float("nan")]), "needs a number in bbox"),
        (["a.jpg"], box(bbox=[0.1, 0.2, 0.3, 0.4]), "must be in pixels"),
        (["a.jpg"], "word", "must be a list of objects"),
        ([{"id": 1}], box(), "needs an id and a file_name"),
    ],
)
def test_faults_are_named(tmp_path, images, annotation, message):
    photo(tmp_path / "a.jpg")
    photo(tmp_path / "b.jpg")
    write(tmp_path / "labels.json", images, [annotation])
    with pytest.raises(DetectorError, match=rf"labels\.json.*{message}"):
        read_split(tmp_path, "all")


def test_an_empty_file_is_named(tmp_path):
    (tmp_path / "result.json").touch()
    with pytest.raises(DetectorError, match=r"result\.json: empty"):
        read_split(tmp_path)


@pytest.mark.parametrize("text", ['{"images": [{"id', "", "[" * 100_000], ids=["cut", "empty", "deep"])
def test_a_broken_file_beside_a_sound_one_is_reported(tmp_path, text):
    photo(tmp_path / "a.jpg")
    write(tmp_path / "train.json", ["a.jpg"], [box()])
    (tmp_path / "val.json").write_text(text)
    with pytest.raises(DetectorError, match=r"val\.json: cannot read the JSON"):
        read_training_data(tmp_path)
