"""Images of any depth, orientation and number of pages, and the range that is fitted to them."""

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from detector.data import Dataset, Sample
from detector.data.images import SUFFIXES, as_pixels, drawing_bytes, pages, read_image, read_pixels
from detector.data.images.intensity import IntensityWarning, to_8_bits
from detector.data.images.walk import walk
from detector.errors import DetectorError
from detector.model.inputs import InputConfig
from detector.training.recipe import make_recipe
from detector.training.sizing import model_view


def cell(seed=0):
    """Counts of 330 on a background of 180. The cell is a 2000th of the image."""
    counts = np.random.default_rng(seed).normal(180, 4, (400, 500)).round()
    counts[20:30, 40:50] += 150
    return counts


def contrast(image):
    grey = np.asarray(image.convert("L"), float)
    return grey[20:30, 40:50].mean() - np.median(grey)


def dataset_of(folder, images, suffix=".tif", write=tifffile.imwrite):
    samples = []
    for number, values in enumerate(images):
        write(path := folder / f"{number}{suffix}", values)
        samples.append(Sample(path, (400, 500), np.float32([[40, 20, 50, 30]]), ("a",), np.zeros(1, bool)))
    return Dataset(samples)


def spoilt(values, place, value):
    values[place] = value
    return values


def write_png(path, values):
    path.write_bytes(imagecodecs.png_encode(values))


DEEP = {
    "16 bits": lambda v: v.astype(np.uint16),
    "12 bits": lambda v: (v * 11).astype(np.uint16),
    "big-endian": lambda v: v.astype(">u2"),
    "signed": lambda v: (v - 1000).astype(np.int16),
    "32 bits": lambda v: (v + 3e9).astype(np.uint32),
    "tiny floats": lambda v: (v * 1e-9).astype(np.float32),
    "float64 and NaN": lambda v: spoilt(v, np.s_[100:200], np.nan),
    "hot pixel": lambda v: spoilt(v, np.s_[0, 0], 65535).astype(np.uint16),
    "hot column": lambda v: spoilt(v, np.s_[:, 300], 65535).astype(np.uint16),
    "colour": lambda v: np.dstack([v] * 3).astype(np.uint16),
}


@pytest.mark.parametrize("kind", DEEP)
def test_a_deep_image_keeps_its_contrast_with_or_without_a_model(tmp_path, kind):
    dataset = dataset_of(tmp_path, [DEEP[kind](cell(seed)) for seed in range(2)])
    for preset in ("default", "paper"):
        inputs = make_recipe(dataset, {"steps": 1, "preset": preset})[0].inputs
        assert contrast(read_image(dataset.samples[0].path, inputs)) > 170
    assert contrast(read_image(dataset.samples[0].path)) > 170


def test_a_colour_png_keeps_its_lower_bits(tmp_path):
    values = np.dstack([cell(seed) for seed in range(3)]).astype(np.uint16)
    write_png(tmp_path / "a.png", values)
    for source in (tmp_path / "a.png", Image.open(tmp_path / "a.png"), values.transpose(2, 0, 1)):
        assert np.array_equal(as_pixels(source), values)


def test_the_fitted_range_passes_over_dirt_and_serves_an_empty_image(tmp_path):
    dataset = dataset_of(tmp_path, [spoilt(cell(), np.s_[200:260, 200:260], 60000).astype(np.uint16)])
    config = make_recipe(dataset, {"steps": 1, "min_size": 400})[0]
    seen = model_view(config, dataset.samples[0])[0]
    assert contrast(seen) > 170
    empty = to_8_bits(as_pixels(cell()[100:].astype(np.uint16)), config.inputs)
    assert np.median(empty) == np.median(seen)


def test_exposures_that_differ_widely_are_each_stretched(tmp_path):
    dataset = dataset_of(tmp_path, [(cell() * gain).astype(np.uint16) for gain in (1, 1, 10, 100)])
    inputs = make_recipe(dataset, {"steps": 1})[0].inputs
    assert all(contrast(read_image(sample.path, inputs)) > 170 for sample in dataset.samples)


@pytest.mark.parametrize("trained", ["8 bits", "16 bits"])
@pytest.mark.parametrize("given", ["8 bits", "12 bits", "signed", "tiny floats"])
def test_values_of_another_kind_are_made_to_look_like_the_training_images(tmp_path, trained, given):
    kinds = DEEP | {"8 bits": lambda v: (v - 120).astype(np.uint8)}
    dataset = dataset_of(tmp_path, [kinds[trained](cell())])
    inputs = make_recipe(dataset, {"steps": 1})[0].inputs
    if given == trained:
        seen = to_8_bits(as_pixels(kinds[given](cell())), inputs)
    else:
        with pytest.warns(IntensityWarning):
            seen = to_8_bits(as_pixels(kinds[given](cell())), inputs, warn=True)
    assert abs(np.asarray(seen, int) - read_image(dataset.samples[0].path, inputs)).max() <= 2


def test_a_model_that_records_no_range_reads_as_it_was_trained_unless_nothing_would_show():
    wide = (cell() * 150).astype(np.uint16)
    assert np.array_equal(to_8_bits(as_pixels(wide), InputConfig()).getchannel(0), (wide / 257).round())
    assert contrast(to_8_bits(as_pixels(cell().astype(np.uint16)), InputConfig())) > 170
    with pytest.warns(IntensityWarning, match="look dim"):
        to_8_bits(as_pixels((cell() * 20).astype(np.uint16)), InputConfig(), warn=True)


def test_8_bit_values_in_a_wider_type_stay_as_they_are():
    photo = np.random.default_rng(0).integers(90, 140, (30, 40, 3), dtype=np.uint8)
    for values in (photo, photo / 255, photo.astype(np.float32), photo.astype(int), photo * np.uint16(257)):
        assert np.array_equal(to_8_bits(as_pixels(values), InputConfig(greys=(10, 240))), photo)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_file_its_pil_image_and_a_deep_copy_are_turned_alike(tmp_path, orientation):
    stored = np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)
    exif = Image.Exif()
    exif[274] = orientation
    for name in ("a.png", "a.jpg", "a.tif"):
        Image.fromarray(stored).save(tmp_path / name, exif=exif)
        upright, opened = read_image(tmp_path / name), Image.open(tmp_path / name)
        assert np.array_equal(as_pixels(opened), upright)
        opened.load()
        assert np.array_equal(as_pixels(opened), upright)
        assert np.array_equal(as_pixels(upright), upright)
    tifffile.imwrite(tmp_path / "b.tif", stored.astype(np.uint16), extratags=[(274, "H", 1, orientation)])
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "a.png"))
    assert np.array_equal(as_pixels(tmp_path / "b.tif"), upright)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_thumbnails_and_pyramid_levels_are_not_pages(tmp_path, dtype):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(np.zeros((7, 7), dtype), subfiletype=1)
        file.write(np.full((61, 80), 1, dtype), compression="lzw")
        file.write(np.zeros((30, 40), dtype))
    assert pages(tmp_path / "a.tif") == [1]
    assert np.array_equal(np.asarray(as_pixels(tmp_path / "a.tif"))[..., 0], np.ones((61, 80)))
    tifffile.imwrite(tmp_path / "a.tif", np.full((61, 80), 2, dtype), append=True)
    assert [np.max(read_pixels(tmp_path / "a.tif", page)[0]) for page in pages(tmp_path / "a.tif")] == [1, 2]
    with pytest.raises(DetectorError, match="has 2 pages"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("compression", [None, "zlib", "lzw"])
def test_a_cut_tiff_gets_a_message(tmp_path, compression):
    tifffile.imwrite(tmp_path / "a.tif", cell(), compression=compression)
    content = (tmp_path / "a.tif").read_bytes()
    for length in (4, 8, 30, 150, len(content) // 2):
        (tmp_path / "b.tif").write_bytes(content[:length])
        with pytest.raises(DetectorError, match=r"b\.tif"):
            read_image(tmp_path / "b.tif")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_drawing_opens_and_is_passed_over_until_it_is_edited(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    path.write_bytes(drawing_bytes(Image.new("RGB", (40, 30), "red"), suffix))
    assert walk(tmp_path) == []
    read_image(path).rotate(90).save(path)
    assert walk(tmp_path) == [path]


@pytest.mark.parametrize("white", [4369, 65535])
@pytest.mark.parametrize("kind", ["P3", "P6"])
def test_a_deep_colour_ppm_keeps_its_values_apart(tmp_path, kind, white):
    values = np.array([[[1000, 1100, 0], [1, 2, white]]], ">u2")
    pixels = values.tobytes() if kind == "P6" else " ".join(map(str, values.flat)).encode()
    (tmp_path / "a.ppm").write_bytes(f"{kind}\n# a comment\n2 1\n{white}\n".encode() + pixels)
    for image in (tmp_path / "a.ppm", Image.open(tmp_path / "a.ppm")):
        assert np.array_equal(as_pixels(image), values * (65535 // white))
