import numpy as np
import pytest
from PIL import Image

from detector.data import read_split
from detector.errors import DetectorError
from detector.images import read_image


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
    assert (empty.boxes.shape, dataset.classes, dataset.notes) == ((0, 4), ("chat noir", "été"), [])


def test_what_is_skipped_is_named(root):
    add(root, "a", annotation(("dot", (5, 5, 5, 5)), ("cell", (1, 1, 9, 9)), ("off", (70, 1, 80, 9))))
    Image.new("RGB", (8, 8)).save(root / "JPEGImages/bare.jpg")
    (root / "Annotations/._a.xml").write_bytes(b"\0\5")
    dataset = read_split(root, "all")
    assert dataset.classes == ("cell",)
    bare, dot, off = dataset.notes
    assert "bare.jpg: skipped" in bare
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
        "found twice.jpg and twice.png",
        "gone.xml: no such file",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("labelled", ["upright", "stored"])
def test_boxes_land_on_their_object_in_a_turned_photograph(root, orientation, labelled):
    stored = Image.new("RGB", (60, 40))
    stored.paste("white", (5, 10, 25, 18))
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored.save(root / "JPEGImages/a.png", exif=exif)
    upright = read_image(root / "JPEGImages/a.png")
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
