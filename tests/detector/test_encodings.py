"""Label files are UTF-8 unless they or the user say otherwise."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from detector import load_model
from detector.data import read_split
from detector.errors import DetectorError
from detector.migrations.runs import decode_as_begun

BOX = "<bndbox><xmin>2</xmin><ymin>1</ymin><xmax>60</xmax><ymax>30</ymax></bndbox>"
VOC = f"<annotation><object><name>NAME</name>{BOX}</object></annotation>"
COCO = {
    "images": [{"id": 1, "file_name": "a.png"}],
    "annotations": [{"image_id": 1, "category_id": 1, "bbox": [2, 1, 9, 9]}],
    "categories": [{"id": 1, "name": "NAME"}],
}
CVAT = '<image name="a.png"><polygon label="NAME" points="1,1;9,9"/></image>'
REGION = {"x": 5, "y": 5, "width": 50, "height": 50, "rectanglelabels": ["NAME"]}
FILES = {
    "a.xml": VOC,
    "cvat.xml": f"<annotations>{CVAT}</annotations>",
    "coco.json": json.dumps(COCO),
    "a.json": json.dumps({"shapes": [{"label": "NAME", "points": [[1, 1], [9, 9]]}]}),
    "tasks.json": json.dumps([{"image": "a.png", "label": [REGION]}]),
    "boxes.csv": "image,class,x1,y1,x2,y2\na.png,NAME,1,1,9,9",
    "classes.txt": "NAME",
    "data.yaml": "names: [NAME]",
}
NAMES = {"gbk": "汽车", "cp1251": "кошка", "shift_jis": "表示", "cp1250": "żółw", "cp1252": "Größe"}


def write(root, file, content):
    Image.new("RGB", (80, 40)).save(root / "a.png")
    (root / file).write_bytes(content)
    if file in ("classes.txt", "data.yaml"):
        (root / "a.txt").write_text("0 .5 .5 .5 .5")


@pytest.mark.parametrize(
    ("file", "encoding"), [*((file, "gbk") for file in FILES), *(("classes.txt", name) for name in NAMES)]
)
def test_an_undeclared_encoding_is_refused_until_it_is_named(tmp_path, file, encoding):
    write(tmp_path, file, FILES[file].replace("NAME", NAMES[encoding]).encode(encoding))
    with pytest.raises(DetectorError, match=f"{file}: not utf-8 text.*--encoding"):
        read_split(tmp_path, "all")
    assert read_split(tmp_path, "all", encoding=encoding).classes == (NAMES[encoding],)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1251"])
def test_a_mark_or_a_declaration_decides(tmp_path, encoding):
    text = f'<?xml version="1.0" encoding="windows-1251"?>{VOC}'.replace("NAME", "кошка")
    write(tmp_path, "a.xml", text.encode(encoding))
    assert read_split(tmp_path, "all", encoding="gbk").classes == ("кошка",)


@pytest.mark.parametrize("declared", ["utf-8", "ansi-ish"])
def test_a_wrong_declaration_is_refused(tmp_path, declared):
    text = f'<?xml version="1.0" encoding="{declared}"?>{VOC}'.replace("NAME", "é")
    write(tmp_path, "a.xml", text.encode("cp1252"))
    with pytest.raises(DetectorError, match=rf"a\.xml: declares {declared}"):
        read_split(tmp_path, "all")


def test_the_commands_take_the_encoding_and_a_run_keeps_it(rcnn, tmp_path, stops):
    write(tmp_path, "classes.txt", "кошка".encode("cp1251"))
    run, given = tmp_path / "run", ("--encoding", "cp1251")
    small = ("--trunk", "test_resnet", "--from-scratch", "--steps", 2, "--min-size", 64, "--device", "cpu")
    assert "кошка" in rcnn("inspect", tmp_path, *given)[1]
    stops[1] = stops.ctrl_c
    assert rcnn("train", tmp_path, "--out", run, *small, *given)[0] == 130
    assert rcnn("train", "--out", run, "--resume", "--device", "cpu")[0] == 0
    assert load_model(run).config.classes == ("кошка",)
    assert "кошка" in rcnn("eval", run, tmp_path, *given)[1]
    with pytest.raises(SystemExit):
        rcnn("inspect", tmp_path, "--encoding", "hex")


def test_a_run_that_began_on_windows_1252_resumes(rcnn, tmp_path):
    """As then, each file is decoded on its own, even against its declaration."""
    for name, start, encoding in (
        ("a", "", "cp1252"),
        ("b", "", "utf-8"),
        ("c", '<?xml version="1.0" encoding="utf-8"?>', "cp1252"),
    ):
        write(tmp_path, f"{name}.xml", (start + VOC.replace("NAME", "Größe")).encode(encoding))
        Image.new("RGB", (80, 40)).save(tmp_path / f"{name}.png")
    assert read_split(tmp_path, "all", encoding=decode_as_begun).classes == ("Größe",)

    stored = Path(shutil.copytree(Path(__file__).parent / "version_2", tmp_path / "stored"))
    for path in stored.glob("scenes/Annotations/*.xml"):
        path.write_bytes(path.read_bytes() + "<!-- Größe -->".encode("cp1252"))
    assert rcnn("train", stored / "scenes", "--out", stored, "--resume", "--device", "cpu")[0] == 0
