"""LabelMe, CVAT, Label Studio and CSV, and folders that mix formats."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

from detector.data import read_split, read_training_data
from detector.errors import DetectorError

BOX = [20, 10, 60, 30]
ROW = "0 0.5 0.5 0.5 0.5"
CORNERS = "<bndbox><xmin>20</xmin><ymin>10</ymin><xmax>60</xmax><ymax>30</ymax></bndbox>"


def voc(name="cat", more=""):
    return f"<annotation><object><name>{name}</name>{CORNERS}{more}</object></annotation>"


def write(root, files, images=("a.png",)):
    for name in [*files, *images]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
    for name in images:
        Image.new("RGB", (80, 40)).save(root / name)
    for name, content in files.items():
        text = json.dumps(content) if isinstance(content, dict | list) else content
        (root / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def read(root, split="all"):
    """Each image's objects, as the class followed by the corners."""
    return {
        sample.path.name: [
            [n, *box] for n, box in zip(sample.names, np.round(sample.boxes).tolist(), strict=True)
        ]
        for sample in read_split(root, split).samples
    }


def notes(root):
    return "\n".join(read_split(root, "all").notes)


def test_labelme_shapes(tmp_path):
    shapes = [
        {"label": "box", "shape_type": "rectangle", "points": [[60, 10], [20, 30]]},
        {"label": "disc", "shape_type": "circle", "points": [[20, 20], [23, 24]]},
        {"label": "parts", "points": [[1, 2], [5, 2], [3, 6]], "group_id": 0},
        {"label": "parts", "shape_type": "polygon", "points": [[11, 2], [15, 2], [13, 9]], "group_id": 0},
        {"label": "dot", "shape_type": "point", "points": [[4, 4]]},
    ]
    files = {
        "json/a.json": {"shapes": shapes, "imagePath": "..\\old.png", "imageWidth": 80, "imageHeight": 40},
        "json/test_1.json": {"shapes": [], "imagePath": "../b.png"},
    }
    write(tmp_path, files, ["a.png", "b.png", "unlabelled.png"])
    objects = [["box", *BOX], ["disc", 15, 15, 25, 25], ["parts", 1, 2, 15, 9]]
    assert read(tmp_path) == {"a.png": objects, "b.png": []}
    assert "shape 5: skipped, as a shape of type 'point'" in notes(tmp_path)


def test_a_cvat_project(tmp_path):
    text = """<annotations><version>1.1</version><meta/>
    <image id="0" name="a.png" subset="Train" width="80" height="40"><tag label="day"/>
      <box label="turned" xtl="20" ytl="10" xbr="50" ybr="30" rotation="90.00"/>
      <ellipse label="oval" cx="40" cy="20" rx="10" ry="4" rotation="90"/>
      <polygon label="outline" points="20,10;60,12;30,30"/>
      <mask label="mask" rle="0, 800" left="20" top="10" width="40" height="20"/>
    </image><image id="1" name="a.png" subset="Validation" width="80" height="40"/></annotations>"""
    write(tmp_path, {"annotations.xml": text}, ["images/Train/a.png", "images/Validation/a.png"])
    objects = [["turned", 25, 5, 45, 35], ["oval", 36, 10, 44, 30], ["outline", *BOX], ["mask", *BOX]]
    for data in (tmp_path, tmp_path / "annotations.xml"):
        assert (read(data, "train"), read(data, "val")) == ({"a.png": objects}, {"a.png": []})


def test_cvat_tracks(tmp_path):
    boxes = "".join(
        f'<box frame="{i}" outside="{i - 7}" xtl="20" ytl="10" xbr="60" ybr="30"/>' for i in (7, 8)
    )
    text = f'<annotations><meta/><track id="0" label="car">{boxes}</track></annotations>'
    write(tmp_path, {"annotations.xml": text}, ["images/frame_000007.PNG", "images/frame_000008.PNG"])
    assert read(tmp_path) == {"frame_000007.PNG": [["car", *BOX]]}


@pytest.mark.parametrize(
    ("start", "stills", "expected"), [(0, "0123", 2), (0, "1234", 3), (1, "123", 2), (0, "123", None)]
)
def test_stills_that_are_numbered_from_one(tmp_path, start, stills, expected):
    meta = f"<meta><task><start_frame>{start}</start_frame><stop_frame>3</stop_frame></task></meta>"
    track = '<track id="0" label="car"><box frame="2" xtl="20" ytl="10" xbr="60" ybr="30"/></track>'
    files = {"annotations.xml": f"<annotations>{meta}{track}</annotations>"}
    write(tmp_path, files, [f"images/frame_00000{i}.png" for i in stills])
    if expected:
        assert read(tmp_path) == {f"frame_00000{expected}.png": [["car", *BOX]]}
    else:
        with pytest.raises(DetectorError, match="could be frame 0 or 1"):
            read(tmp_path)


SIZE = {"original_width": 80, "original_height": 40}
RECTANGLE = {"x": 25, "y": 25, "width": 50, "height": 50, "rotation": 0}
REGIONS = [
    RECTANGLE | {"rectanglelabels": ["cat"]},
    RECTANGLE | {"choices": ["asleep"]},
    {"x": 25, "y": 25, "width": 25, "height": 25, "rotation": 90, "rectanglelabels": ["turned"]},
    {"points": [[25, 25], [75, 30], [50, 75]], "polygonlabels": ["outline"]},
    {"x": 50, "y": 50, "radiusX": 25, "radiusY": 25, "ellipselabels": ["oval"]},
]


@pytest.mark.parametrize("export", ["full", "min"])
@pytest.mark.parametrize(
    "url",
    [
        "/data/upload/3/8f2a1b3c-my_a.png",
        "/data/local-files/?d=my%20a.png",
        "https://example.com/my%20a.png?key=1.2",
    ],
)
def test_label_studio(tmp_path, export, url):
    if export == "min":
        tasks = [
            {"photo": url, "id": 1, "annotation_id": 2, "label": [SIZE | region for region in REGIONS]},
            {"photo": "b.png", "id": 2, "annotation_id": 3},
            {"photo": "c.png", "id": 3, "annotation_id": None},
        ]
    else:
        result = [SIZE | {"from_name": "label", "value": region} for region in REGIONS]
        done = [{"result": result, "updated_at": "2024-02"}, {"result": [], "updated_at": "2024-01"}]
        tasks = [
            {"data": {"photo": url}, "annotations": done},
            {
                "data": {"photo": "b.png"},
                "annotations": [{"result": []}],
                "predictions": [{"result": result}],
            },
            {"data": {"photo": "c.png"}, "annotations": [{"result": [], "was_cancelled": True}]},
        ]
    write(tmp_path, {"annotations.json": tasks}, ["images/my a.png", "images/b.png", "images/c.png"])
    objects = [["cat", *BOX], ["turned", 10, 10, 20, 30], ["outline", *BOX], ["oval", *BOX]]
    assert read(tmp_path) == read(tmp_path / "annotations.json") == {"my a.png": objects, "b.png": []}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\r\na.png,80,40,café,20,10,60,30\r\n,,,,,,,\r\n",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width\ncafé,20,10,40,20,a.png,80",
        "sep=;\nMy boxes;;\n\nImage;Label;X (px);Y (px);Width;Height\nC:\\old\\a.png;café;20,000;10,0;40;20",
        '"Image ID"\t"Class"\tx0\ty0\tx1\ty1\ra\t"café"\t60\t30\t20\t10\r',
        ",path, class, x1, y1, x2, y2\n0,a.png, café, 20, 10, 60, 30\n,path, class, x1, y1, x2, y2",
        "image,class,x_center,y_center,w,h\na.png,café,.5,.5,.5,.5",
    ],
    ids=["tensorflow", "makesense", "spreadsheet", "tabs", "joined", "shares"],
)
def test_tables(tmp_path, text, encoding):
    write(tmp_path, {"boxes.csv": text.encode(encoding)})
    assert read(tmp_path) == read(tmp_path / "boxes.csv") == {"a.png": [["café", *BOX]]}


HEADER = "image,class,xmin,ymin,xmax,ymax"


def task(data, *targets):
    result = [SIZE | {"from_name": "label", "to_name": name, "value": REGIONS[0]} for name in targets]
    return {"data": data, "annotations": [{"result": result}]}


STORED = task({}, "image")["annotations"][0] | {"id": 1, "task": {"data": {"image": "a.png"}}}


def test_a_region_lands_on_the_image_that_it_names(tmp_path):
    tasks = [task({"image": "a.png", "image2": "b.png"}, "image2")]
    write(tmp_path, {"b.json": tasks}, [f"{name}.png" for name in "abcd"])
    assert read(tmp_path) == {"b.png": [["cat", *BOX]]}
    write(tmp_path, {"b.json": [*tasks, task({"image": "c.png", "image2": "d.png"}, "image")]})
    assert read(tmp_path) == {"a.png": [], "b.png": [["cat", *BOX]], "c.png": [["cat", *BOX]], "d.png": []}


@pytest.mark.parametrize(
    ("row", "box"),
    [
        ('"1,100",200,"1,500.5","1,250"', [1100, 200, 1500.5, 1250]),
        ('"1.100",200,"1.500,5","1.250"', [1100, 200, 1500.5, 1250]),
        ('"1,125",200,"1500,5",1250', [1.125, 200, 1500.5, 1250]),
        ('1.125,200,"1,500.5",1250', [1.125, 200, 1500.5, 1250]),
    ],
)
def test_the_other_numbers_tell_what_a_mark_parts(tmp_path, row, box):
    write(tmp_path, {"b.csv": f"{HEADER}\na.png,fox,{row}"})
    Image.new("1", (1600, 1300)).save(tmp_path / "a.png")
    assert read_split(tmp_path, "all").samples[0].boxes.tolist() == [box]


def test_open_images(tmp_path):
    text = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsOccluded,IsGroupOf\n"
    rows = [f"a,xclick,/m/{crowd},1,.25,.75,.25,.75,0,{crowd}" for crowd in (0, 1, -1)]
    write(tmp_path, {"annotations-bbox.csv": text + "\n".join(rows)})
    (sample,) = read_split(tmp_path, "all").samples
    assert (sample.boxes.tolist(), sample.crowd.tolist()) == ([BOX] * 3, [False, True, False])


@pytest.mark.parametrize("text", ["1,260.5", "1.260,5", "1\xa0260,5", "1'260.5", "1260,500"])
def test_thousands_and_totals(tmp_path, text):
    write(tmp_path, {"b.csv": f'{HEADER}\na.png,cat,1,1,"{text}",9\na.png,Cat,1,1,9,9\nTotal,,2,2,9,9'})
    Image.new("1", (2000, 10)).save(tmp_path / "a.png")
    assert read_split(tmp_path, "all").samples[0].boxes[:, 2].tolist() == [1260.5, 9]
    assert "'Cat' and 'cat' are read as different classes" in notes(tmp_path)


def test_a_tables_splits_and_backgrounds(tmp_path):
    text = f"{HEADER},split\na.png,cat,20,10,60,30,Train\nb.png,,,,,,valid"
    write(
        tmp_path,
        {"boxes.csv": text, "found.csv": f"{HEADER},score\nc.png,cat,1,1,9,9,.5"},
        ["a.png", "b.png", "c.png"],
    )
    assert (read(tmp_path, "train"), read(tmp_path, "val")) == ({"a.png": [["cat", *BOX]]}, {"b.png": []})
    assert "c.png" not in read(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "b.csv",
            f'{HEADER}\na.png,cat,1,1,"1,234",9',
            "line 2 has 1,234 in xmax, which could be 1.234 or 1234",
        ),
        ("b.csv", f"{HEADER}\na.png,cat,1,5,1,9,9", "line 2 has more cells than the header"),
        ("b.csv", f"{HEADER}\n,cat,1,1,9,9", "line 2 names no image"),
        ("b.csv", f"{HEADER}\na.png,,1,1,9,9", "line 2 has no class for its box"),
        ("b.csv", f"{HEADER}\nlost.png,cat,1,1,9,9", "no such image, listed in b.csv"),
        ("b.csv", f"{HEADER}\na.png,cat,20,10,1.500,1.250", "could be 1.500 or 1500"),
        ("b.csv", f"{HEADER},angle_deg\na.png,cat,20,10,60,30,(20)", "needs a number in angle"),
        ("b.csv", "a.png,0,1,1,9,9", "needs a header"),
        ("b.csv", "photo,a,b,c,d,kind\na.png,1,1,9,9,cat", "needs a header"),
        ("b.csv", "a.png,20,10,9,9,cat", "line 1 is not keras-retinanet's"),
        ("b.csv", f'{HEADER}\na.png,cat,"1,5",1,"1.250",9', "could be 1.250 or 1250"),
        ("b.csv", f'{HEADER}\na.png,cat,"1,5","1,200.5","1,250",9', "could be 1.250 or 1250"),
        ("b.csv", "image,class,cx,cy,w,h,angle\na.png,cat,40,20,40,20,30", "degrees or radians"),
        ("b.csv", f"{HEADER},rotation\na.png,cat,20,10,60,30,.52", "degrees or radians"),
        ("b.csv", "image,class,cx,cy,w,h,angle_deg\na.png,cat,.5,.5,.5,.5,30", "must be in pixels"),
        ("b.csv", "image,width,height,class,x,y,dx,dy\na.png,80,40,cat,20,10,9,9", "height of the image"),
        ("b.csv", f"{HEADER},iscrowd\na.png,cat,1,1,9,9,many", "needs 0 or 1 in crowd"),
        ("b.csv", 'image,label\na.png,"[{""x"": 25}]"', "JSON in a cell.*export"),
        ("a.xml", voc().replace("bndbox", "robndbox"), "roLabelImg.*convert"),
        ("labelTxt/a.txt", "gsd:0.1\n1.0 1 9 1 9 9 1 9 plane 0", "DOTA.*export"),
        ("1", STORED, "storage files; export"),
        ("1.json", STORED, "storage files; export"),
        ("b.json", [{"data": {"image": "a.png"}}], "list of images with no annotations.*export"),
        ("b.json", [task({"images": ["a.png"]}, "image")], "a list of images.*export"),
        ("b.json", [task({"image": "a.png", "image2": "b.png"}, "right")], "do not say which"),
        ("b.csv", "image,class,x,y,w,h\na.png,cat,.5,.5,.2,.2", "centre or corner"),
        ("b.xlsx", "PK", "save it as CSV"),
        ("a.json", {"shapes": [{"label": "cat", "points": [1, 2]}]}, "shape 1 needs points"),
        ("b.xml", '<annotations><image name="a.png"><box label="x"/></image></annotations>', "number in xtl"),
        ("b.json", [{"image": "a.png", "box": [SIZE | RECTANGLE]}], "a region with no label"),
    ],
)
def test_faults_are_named(tmp_path, name, content, message):
    write(tmp_path, {name: content})
    with pytest.raises(DetectorError, match=message):
        read(tmp_path)


def coco(name, **annotation):
    box = {"image_id": 1, "category_id": 1, "bbox": [20, 10, 40, 20]} | annotation
    return {
        "images": [{"id": 1, "file_name": name}],
        "annotations": [box],
        "categories": [{"id": 1, "name": "cat"}],
    }


ROTATION = "<attributes><attribute><name>rotation</name><value>30.0</value></attribute></attributes>"
DECLARED = '<?xml version="1.0" encoding="{}"?>'
TURNED = [18, 1, 62, 39]  # 40 cos 30 + 20 sin 30 wide, and 40 sin 30 + 20 cos 30 high


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.xml": voc(more=ROTATION)}, ["cat", *TURNED]),
        ({"c.json": coco("a.png", attributes={"rotation": 330})}, ["cat", *TURNED]),
        ({"c.json": coco("a.png", bbox=[60, 30, -40, -20])}, ["cat", *BOX]),
        ({"c.json": coco("/data/local-files/?d=a.png")}, ["cat", *BOX]),
        ({"a.xml": voc().replace(">20<", ">11,75<")}, ["cat", 12, 10, 60, 30]),
        ({"a.xml": (DECLARED.format("GB2312") + voc("猫")).encode("gb2312")}, ["猫", *BOX]),
        ({"a.xml": voc("猫").encode("utf-16"), "train.txt": "a".encode("utf-16")}, ["猫", *BOX]),
        ({"a.txt": f"{ROW}\n{ROW}0", "classes.txt": "Größe\r\n\r\n"}, ["Größe", *BOX]),
        ({"a.txt": ROW.encode("utf-16"), "labels.txt": "niño".encode("utf-16")}, ["niño", *BOX]),
        ({"annotations/a.txt": "3 .5 .5 -.5 .5"}, ["3", *BOX]),
        ({"b.json": [task({"image": "/data/0a1b2c3d-a.png", "name": "a.png"}, "img")]}, ["cat", *BOX]),
        ({"b.csv": "image,class,x1,y1,x2,y2,x3,y3,x4,y4\na,cat,30,10,60,20,50,30,20,25"}, ["cat", *BOX]),
        ({"b.csv": "image,class,xtl,ytl,xtr,ytr,xbr,ybr,xbl,ybl\na,c,30,10,60,20,50,30,20,25"}, ["c", *BOX]),
        ({"b.csv": "image,class,x,y,w,h,x1,y1,x2,y2,x3,y3\na,c,20,10,40,20,25,15,35,15,30,25"}, ["c", *BOX]),
        ({"b.csv": "filename,width,height,class,x,y,bw,bh\na.png,80,40,cat,20,10,40,20"}, ["cat", *BOX]),
        ({"b.csv": "image,class,cx,cy,w,h,angle\na,cat,40,20,40,20,0"}, ["cat", *BOX]),
        ({"b.csv": "image,class,cx,cy,w,h,Angle (°)\na,cat,40,20,40,20,30"}, ["cat", *TURNED]),
        ({"b.csv": "image,class,cx,cy,w,h,theta_rad\na,cat,40,20,40,20,.5236"}, ["cat", *TURNED]),
        ({"b.csv": f"{HEADER},rotation\na,cat,20,10,60,30,30"}, ["cat", *TURNED]),
        ({"b.csv": '\ufeff"a.png",,,,,\r\na.png,20,10,60,30,猫'}, ["猫", *BOX]),
        ({"b.csv": "sep=;\nMy boxes\n\ncat;20;10;40;20;a.png;80;40\nTotal;20"}, ["cat", *BOX]),
        ({"b.csv": f"{HEADER}\n,,px,px,px,px\na,cat,20,10.125,60.125,30"}, ["cat", *BOX]),
    ],
)
def test_one_box_however_it_is_written(tmp_path, files, expected):
    write(tmp_path, files)
    assert read(tmp_path) == {"a.png": [expected]}


@pytest.mark.parametrize(
    "top", [{}, {"classes.txt": "live\ndead"}, {"data.yaml": "train: [x, y]\nnames: [live, dead]"}]
)
@pytest.mark.parametrize(
    ("images", "labels", "lists"),
    [("{}", "{}", "{}"), ("{}/images", "{}/labels", "{}"), ("{}/images", "{}/annotations", "{}/annotations")],
)
def test_each_folder_has_its_own_class_list(tmp_path, top, images, labels, lists):
    write(tmp_path, top, [])
    for batch, names in (("x", "live\ndead"), ("y", "dead\nlive")):
        files = {f"{labels.format(batch)}/{batch}.txt": ROW, f"{lists.format(batch)}/classes.txt": names}
        write(tmp_path, files, [f"{images.format(batch)}/{batch}.png"])
    for data in [tmp_path, *tmp_path.glob("data.yaml")]:
        assert read(data) == {"x.png": [["live", *BOX]], "y.png": [["dead", *BOX]]}


def test_labels_between_two_class_lists_are_refused(tmp_path):
    write(tmp_path, {"a.txt": ROW, "x/classes.txt": "live\ndead", "y/classes.txt": "dead\nlive"})
    with pytest.raises(DetectorError, match=r"could be those of .*x/classes\.txt or of .*y/classes\.txt"):
        read(tmp_path)


@pytest.mark.parametrize(
    "more",
    [
        {"classes.txt": "cat"},
        {"classes.txt": "cat", "train.txt": "x/a.png\nx/b.png\nx/c.png\nx/d.png"},
        {"data.yaml": "train: x\nnames: [cat]"},
    ],
)
def test_each_image_takes_its_labels_from_the_format_that_has_them(tmp_path, more):
    shape = {"label": "cat", "shape_type": "rectangle", "points": [BOX[:2], BOX[2:]]}
    files = {
        "x/a.xml": voc(),
        "x/b.txt": ROW,
        "x/c.json": {"shapes": [shape]},
        "x/e.csv": f"{HEADER}\nd,cat,20,10,60,30",
    }
    write(tmp_path, files | more, [f"x/{name}.png" for name in "abcd"])
    assert read(tmp_path, "train" if "train" in str(more) else "all") == {
        f"{n}.png": [["cat", *BOX]] for n in "abcd"
    }
    assert "no label file" not in notes(tmp_path) and "no annotation" not in notes(tmp_path)


@pytest.mark.parametrize(("shift", "count"), [(0, 1), (40, 2)], ids=["copy", "namesake"])
def test_a_converters_copy_is_read_once(tmp_path, shift, count):
    shape = {"label": "cat", "shape_type": "rectangle", "points": [BOX[:2], BOX[2:]]}
    write(tmp_path, {"a.json": {"shapes": [shape]}, "voc/Annotations/a.xml": voc()}, ["voc/JPEGImages/a.jpg"])
    pixels = np.random.default_rng(0).integers(0, 256, (100, 200, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.jpg", quality=95)
    Image.fromarray(np.roll(pixels, shift, 1)).save(tmp_path / "voc/JPEGImages/a.jpg")
    assert len(read_split(tmp_path, "all").samples) == count


@pytest.mark.parametrize("prefix", ["0a1b2c3d-my_a", "0a1b2c3d__my%20a"])
@pytest.mark.parametrize(
    ("name", "content"), [("{}.txt", ROW), ("labels/{}.txt", ROW), ("Annotations/{}.xml", voc("0"))]
)
def test_label_studios_file_for_each_image_finds_the_original(tmp_path, prefix, name, content):
    write(tmp_path, {name.format(prefix): content}, ["my a.png"])
    assert read(tmp_path) == {"my a.png": [["0", *BOX]]}
    write(tmp_path, {name.format("ffffffff-my_a"): content}, [])
    with pytest.raises(DetectorError, match="keep one"):
        read(tmp_path)


def test_a_date_is_no_upload_prefix_if_its_image_is_there(tmp_path):
    write(tmp_path, {"20240131-a.txt": ROW}, ["20240131-a.png", "a.png"])
    assert read(tmp_path) == {"20240131-a.png": [["0", *BOX]], "a.png": []}


def test_a_second_export_of_the_same_images_is_not_read_again(tmp_path):
    write(tmp_path, {"one/a.xml": voc(), "two/deep/c.json": coco("a.png")}, ["one/a.png"])
    shutil.copy(tmp_path / "one/a.png", tmp_path / "two/deep")
    assert len(read_split(tmp_path, "all").samples) == 1


def test_classes_from_another_format_have_no_coco_ids(tmp_path):
    write(tmp_path, {"c.json": coco("a.png"), "more/b.xml": voc("dog")}, ["a.png", "more/b.png"])
    dataset = read_training_data(tmp_path, "all")[0]
    assert (dataset.classes, dataset.category_ids) == (("cat", "dog"), {})
