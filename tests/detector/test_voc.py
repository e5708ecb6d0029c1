import warnings

import numpy as np
import pytest
from PIL import Image

from detector.data import read_split
from detector.data.images import read_image
from detector.errors import DetectorError


def annotation(*objects, extra=""):
    text = f"<annotation>\n{extra}"
    for name, box, *rest in objects:
        corners = "".join(
            f"<{k}>{v}</{k}>\n" for k, v in zip(["xmin", "ymin", "xmax", "ymax"], box, strict=True)
        )
        text += f"<object><name>{name}</name>{''.join(rest)}<bndbox>{corners}</bndbox></object>\n"
    return text + "</annotation>"


@pytest.fixture
def root(tmp_path):
    for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (tmp_path / folder).mkdir(parents=True)
    return tmp_path


def add(root, name, text, suffix=".jpg"):
    (root / "Annotations" / f"{name}.xml").write_bytes(text.encode())
    Image.new("RGB", (60, 40)).save(root / "JPEGImages" / f"{name}{suffix}")


def test_files_as_people_save_them(root):
    part = "<part><name>ear</name><bndbox><xmin>9</xmin></bndbox></part>"
    text = annotation(
        (" chat noir\n", (" 1.5 ", "2", "30.25", "\n20"), part),
        ("été", (70, 50, 50, -3), "<difficult> 1 </difficult>"),
        extra="<filename>other.jpg</filename><size><width>0</width><height>0</height></size>",
    )
    add(root, "v1.2 e\u0301", "\ufeff" + text.replace("\n", "\r\n"), ".JPG")
    add(root, "empty", annotation(), ".png")
    add(root, "unlisted", "not XML")
    (root / "ImageSets/Main/train.txt").write_bytes("\ufeffv1.2 é \r\n\r\nempty.png\r\nempty".encode())
    dataset = read_split(root, "train")
    full, empty = dataset.samples
    assert full.boxes.tolist() == [[1.5, 2, 30.25, 20], [50, 0, 60, 40]]
    assert (full.names, full.ignored.tolist(), full.size) == (("chat noir", "été"), [False, True], (40, 60))
    assert (empty.boxes.shape, dataset.classes) == ((0, 4), ("chat noir", "été"))
    assert dataset.notes[0] == "the split 'unlisted' has 1 image in no other"


def test_what_is_skipped_is_named(root):
    add(root, "a", annotation(("dot", (5, 5, 5, 5)), ("cell", (1, 1, 9, 9)), ("off", (70, 1, 80, 9))))
    Image.new("RGB", (8, 8)).save(root / "JPEGImages/bare.jpg")
    (root / "Annotations/._a.xml").write_bytes(b"\0\5")
    dataset = read_split(root, "all")
    assert dataset.classes == ("cell",)
    *_, boxes, images, dot, off = dataset.notes
    assert boxes == "skipped 2 empty boxes in 'all'"
    assert images == f"skipped 1 image with no annotation: {root}/JPEGImages/bare.jpg"
    assert "a.xml: skipped the dot box (5, 5, 5, 5)" in dot
    assert "a.xml: skipped the off box" in off


def test_every_broken_file_is_named_at_once(root):
    good = annotation(("a", (1, 1, 9, 9)))
    texts = {
        "cut": good[:30],
        "word": annotation(("a", (1, "one", 9, 9))),
        "nan": annotation(("a", (1, 1, "nan", 9))),
        "nameless": annotation(("", (1, 1, 9, 9))),
        "other": "<svg/>",
    }
    for name, text in (texts | dict.fromkeys(["lost", "short", "twice", "fine"], good)).items():
        add(root, name, text)
    (root / "JPEGImages/lost.jpg").unlink()
    (root / "JPEGImages/short.jpg").write_bytes((root / "JPEGImages/fine.jpg").read_bytes()[:-20])
    add(root, "twice", good, ".png")
    (root / "ImageSets/Main/val.txt").write_text(
        "\n".join([*texts, "lost", "short", "twice", "fine", "gone"])
    )
    with pytest.raises(DetectorError, match="9 of the 10") as caught:
        read_split(root, "val")
    for part in (
        "cut.xml: cannot read the XML",
        "word.xml: object 1 needs a number in <ymin>, got 'one'",
        "nan.xml: object 1 needs a number in <xmax>",
        "nameless.xml: object 1 has no <name>",
        "other.xml: not a VOC annotation",
        "lost.xml: needs one image",
        "short.jpg: cannot read the image",
        "twice.jpg and ",
        "gone.xml: no such file",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("xml", "image"),
    [
        ("", ""),
        ("boxes", "pics"),
        ("", "images"),
        ("labels", ""),
        ("VOCdevkit/VOC2007/Annotations", "VOCdevkit/VOC2007/JPEGImages"),
    ],
)
def test_layouts(tmp_path, xml, image):
    for folder in (xml, image, "__MACOSX", "SegmentationClass"):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
    text = annotation(("a", (1, 2, 9, 8)))
    (tmp_path / xml / "x.xml").write_text(f"\n<?xml version='1.0'?>{text}")
    (tmp_path / xml / "renamed.xml").write_text(annotation(extra="<filename>C:\\y.png</filename>"))
    (tmp_path / "__MACOSX/x.xml").write_text("litter")
    for path in (f"{image}/X.JPG", f"{image}/y.png", "SegmentationClass/x.png"):
        Image.new("RGB", (60, 40)).save(tmp_path / path.lstrip("/"))
    found = {sample.path: sample.boxes.tolist() for sample in read_split(tmp_path, "all").samples}
    assert found == {tmp_path / image / "X.JPG": [[1, 2, 9, 8]], tmp_path / image / "y.png": []}


@pytest.mark.parametrize("layout", ["{split}/{file}", "{split}/{kind}/{file}", "{kind}/{split}/{file}"])
def test_a_missing_image_is_not_replaced_by_its_namesake_in_another_split(tmp_path, layout):
    for split, width in (("train", 30), ("valid", 50)):
        xml, image = (
            tmp_path / layout.format(split=split, kind=kind, file=file)
            for kind, file in (("xml", "1.xml"), ("img", "1.png"))
        )
        for path in (xml, image):
            path.parent.mkdir(parents=True, exist_ok=True)
        xml.write_text(annotation((split, (1, 2, 9, 8))))
        Image.new("RGB", (width, 40)).save(image)
    assert [(s.names, s.size) for s in read_split(tmp_path, "val").samples] == [(("valid",), (40, 50))]
    image.unlink()
    with pytest.raises(DetectorError, match=r"1\.xml: needs one image"):
        read_split(tmp_path, "val")
    assert [(s.names, s.size) for s in read_split(tmp_path, "train").samples] == [(("train",), (40, 30))]


def test_limits_are_refused_before_the_work(root):
    laughs = "".join(f'<!ENTITY e{i + 1} "{f"&e{i};" * 10}">' for i in range(9))
    add(root, "bomb", f'<!DOCTYPE annotation [<!ENTITY e0 "ha">{laughs}]><annotation>&e9;</annotation>')
    add(root, "long", annotation())
    with (root / "Annotations/long.xml").open("ab") as file:
        file.truncate(2**24 + 1)
    for name, side in (("large", 13_000), ("huge", 60_000)):
        add(root, name, annotation())
        (root / f"JPEGImages/{name}.jpg").write_text(f"P6 {side} {side} 255 ")
    with pytest.raises(DetectorError, match="4 of the 4") as caught, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        read_split(root, "all")
    assert "bomb.xml: cannot read the XML: it declares entities" in str(caught.value)
    assert "over the limit of 16 MiB" in str(caught.value)
    assert str(caught.value).count("over the limit of 160 million pixels") == 2


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("labelled", ["upright", "stored"])
def test_boxes_land_on_their_object_in_a_turned_photograph(root, orientation, labelled, suffix):
    stored = Image.new("RGB", (60, 40))
    stored.paste("white", (5, 10, 25, 18))
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored.save(root / f"JPEGImages/a{suffix}", exif=exif, **({} if suffix == ".tif" else {"quality": 100}))
    upright = read_image(root / f"JPEGImages/a{suffix}").point(lambda value: 255 * (value > 128))
    assert upright.size == (40, 60)
    seen = upright if labelled == "upright" else stored
    size = f"<size><width>{seen.width}</width><height>{seen.height}</height></size>"
    (root / "Annotations/a.xml").write_text(annotation(("a", seen.getbbox()), extra=size))
    assert read_split(root, "all").samples[0].boxes.tolist() == [list(upright.getbbox())]


GREY = Image.new("RGB", (4, 4), (102, 102, 102))
MODES = {
    "grey.png": GREY.convert("L"),
    "grey-alpha.png": GREY.convert("LA"),
    "palette.png": GREY.convert("P"),
    "alpha.png": GREY.convert("RGBA"),
    "half-clear.png": Image.new("RGBA", (4, 4), (0, 0, 0, 153)),
    "cmyk.tif": GREY.convert("CMYK"),
    "deep.png": Image.fromarray(np.full((4, 4), 102 * 257, np.uint16)),
    "float.tif": Image.fromarray(np.full((4, 4), 0.4, np.float32)),
}


@pytest.mark.parametrize("name", MODES)
def test_every_pixel_format_reads_as_the_same_rgb(tmp_path, name):
    MODES[name].save(tmp_path / name)
    assert np.array_equal(read_image(tmp_path / name), GREY)
