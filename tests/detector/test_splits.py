from pathlib import Path

import pytest

from detector.data import read_split, read_training_data
from detector.data.splits import Splits
from detector.data.types import Entry, Source
from detector.demo.scenes import write_scenes
from detector.errors import DetectorError


def made(names):
    splits = Splits(Source("any", [Entry.broken(Path(name), "") for name in names]))
    return {str(entry.path): split for split, entries in splits.given.items() for entry in entries}


def test_an_automatic_split_depends_on_each_name_alone():
    names = [f"photo{i}.jpg" for i in range(1000)]
    whole = made(names)
    assert 160 < list(whole.values()).count("val") < 240
    assert made(names[::-7]).items() <= whole.items()
    assert list(made([f"moved/{name}" for name in names]).values()) == list(whole.values())


def test_a_handful_of_images_fills_both_splits():
    for i in range(30):
        assert sorted(made([f"a{i}.jpg", f"b{i}.jpg"]).values()) == ["train", "val"]
    assert made(["only.jpg"]) == {"only.jpg": "train"}


def test_augmented_copies_stay_together():
    splits = made([f"p{i}_jpg.rf.{copy}.jpg" for i in range(50) for copy in ("0a", "ff")])
    assert all(splits[f"p{i}_jpg.rf.0a.jpg"] == splits[f"p{i}_jpg.rf.ff.jpg"] for i in range(50))


def listed(root, lists):
    write_scenes(root, {"x": 4})
    (root / "ImageSets/Main/x.txt").unlink()
    for name, digits in lists.items():
        (root / f"ImageSets/Main/{name}.txt").write_text("\n".join(f"x_000{digit}" for digit in digits))


def digits(dataset):
    return dataset and "".join(sample.path.stem[-1] for sample in dataset.samples)


@pytest.mark.parametrize(
    ("lists", "train", "val", "scored", "held_out"),
    [
        ({"train": "01", "val": "2", "test": "3"}, "01", "2", "3", True),
        ({"Train": "012", "valid": "3", "test": ""}, "012", "3", "3", True),
        ({"trainval": "012", "val": "2", "test": "3"}, "012", None, "3", True),
        ({"train": "012", "val": "3", "test": "23"}, "012", "3", "3", True),
        ({"train": "012", "val": "23"}, "012", "3", "23", False),
        ({"train": "01"}, "01", None, "23", True),
        ({"train": "0123"}, "0123", None, "0123", False),
        ({"test": "3"}, "012", None, "3", True),
    ],
)
def test_what_is_trained_on_and_what_is_scored(tmp_path, lists, train, val, scored, held_out):
    listed(tmp_path, lists)
    assert [digits(dataset) for dataset in read_training_data(tmp_path)] == [train, val]
    dataset = read_split(tmp_path)
    assert (digits(dataset), dataset.held_out) == (scored, None if held_out else False)
    assert ("not held out" not in "".join(dataset.notes)) == held_out


def test_training_and_scoring_agree_on_an_automatic_split_and_say_so(tmp_path):
    listed(tmp_path, {})
    train, val = read_training_data(tmp_path)
    assert sorted(digits(train) + digits(val)) == list("0123")
    for dataset in (read_split(tmp_path), read_split(tmp_path, "test")):
        assert (dataset.split, digits(dataset), dataset.notes) == ("val", digits(val), train.notes)
    assert "a repeatable split was made" in train.notes[0]


def test_a_test_set_is_trained_on_only_by_request(tmp_path):
    listed(tmp_path, {"test": "0123"})
    with pytest.raises(DetectorError, match="pass --split test"):
        read_training_data(tmp_path)
    assert digits(read_training_data(tmp_path, "test")[0]) == digits(read_split(tmp_path)) == "0123"
