"""Masks with several classes, pictures with 16 bits in colour, and the cache of segmentation data."""

import pickle
import shutil

import imagecodecs
import numpy as np
import PIL.Image
import PIL.ImageFilter
import pytest
import tifffile
import torch

from trainlab.blocks.cache import cache_entries, remove_unless_in_use
from trainlab.recipes.segmentation import stored
from trainlab.recipes.segmentation.commands import check, evaluate, experiment
from trainlab.recipes.segmentation.data import prepare_image, read_collection
from trainlab.recipes.segmentation.layouts import list_cases
from trainlab.recipes.segmentation.masks import read_mask
from trainlab.recipes.segmentation.pixels import read_image

TINY = dict(image_size=16, width=4, multipliers=(1,), latent_widths=(2,), respacing="2")
RADIUS = np.hypot(*np.ogrid[-23.3:24, -24.6:23])
REGIONS = (RADIUS < 17).astype(np.uint8) + (RADIUS < 8)  # 0 outside, 1 in a ring and 2 in its core
BANDED = (RADIUS < 9).astype(np.uint8) + (RADIUS < 8)  # the ring is one pixel wide
BLACK, RED, GREEN = (0, 0, 0), (255, 0, 0), (0, 255, 0)


def painted(*values, regions=REGIONS):
    return PIL.Image.fromarray(np.array(values, np.uint8)[regions])


def with_palette(indices, colours):
    picture = PIL.Image.fromarray(indices)
    picture.putpalette([byte for index in range(256) for byte in colours.get(index, BLACK)])
    return picture


def write(root, masks, suffix=".png", reader="masks"):
    for folder in ("images", reader):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for n, mask in enumerate(masks):
        image = np.random.default_rng(n).integers(0, 255, (*mask.size[::-1], 3), np.uint8)
        PIL.Image.fromarray(image).save(root / "images" / f"{n}.png")
        mask.save(root / reader / f"{n}{suffix}")
    return root


VOC = with_palette(np.uint8([0, 255, 15])[BANDED], {15: (192, 128, 128), 255: (224, 224, 192)})
SEVERAL = {  # a mask, what the refusal says, and a label for its core
    "greys": (painted(0, 128, 255), "128, 255", 255),
    "thirds": (painted(0, 85, 170), "85, 170", "170"),
    "small numbers": (painted(0, 1, 2), "1, 2", 2),
    "no background": (painted(2, 3, 1), "1, 2, 3", 1),
    "a band of 255": (painted(0, 255, 1, regions=BANDED), "1, 255", 1),
    "a band of 128": (painted(0, 128, 255, regions=BANDED), "128, 255", 255),
    "palette, by index": (VOC, "15 = #c08080, 255 = #e0e0c0", 15),
    "palette, by colour": (VOC, "15 = #c08080", "#C08080"),
    "colours": (painted(BLACK, GREEN, RED), "#00ff00, #ff0000", "red"),
    "colours on white": (painted((255, 255, 255), GREEN, RED), "255, #00ff00, #ff0000", (255, 0, 0)),
    "colours on nothing": (painted((9, 9, 9, 0), (*GREEN, 255), (*RED, 255)), "#00ff00, #ff0000", "#ff0000"),
}


@pytest.mark.parametrize("kind", SEVERAL)
def test_several_classes_are_refused_until_one_is_chosen(tmp_path, kind):
    mask, said, label = SEVERAL[kind]
    with pytest.raises(ValueError, match=f"0.png holds {said}.*--label"):
        check(write(tmp_path, [mask]))
    assert check(tmp_path, label=label)["stats"]["foreground"] == (RADIUS < 8).mean()
    with pytest.raises(ValueError, match=f"No mask .* has 77, .*{said}"):
        check(tmp_path, label=77)


@pytest.mark.parametrize("values, ring", [((0, 128, 255), 128), ((0, 85, 170), 85), ((BLACK, GREEN, RED), "#00ff00")])
@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_several_classes_are_found_under_ringing_and_blur(tmp_path, values, ring, suffix):
    write(tmp_path, [painted(*values).filter(PIL.ImageFilter.GaussianBlur(0.7 * (suffix == ".png")))], suffix)
    with pytest.raises(ValueError, match="several classes"):
        check(tmp_path)
    assert check(tmp_path, label=ring)["stats"]["foreground"] == pytest.approx((REGIONS == 1).mean(), rel=0.1)


@pytest.mark.parametrize("one, other", [(1, 2), (128, 255), (RED, GREEN)])
def test_classes_that_never_meet_in_one_file(tmp_path, one, other):
    masks = [painted(np.multiply(0, value), value, value) for value in (one, other)]
    with pytest.raises(ValueError, match="0.png holds .*, and .*1.png holds"):
        check(write(tmp_path / "one reader", masks))
    for reader, mask in enumerate(masks):
        write(tmp_path / "two readers", [mask], reader=f"mask-{reader}")
    assert check(tmp_path / "two readers")["stats"]["foreground"] == (REGIONS > 0).mean()


SMOOTHINGS = {
    "blur": lambda mask: mask.filter(PIL.ImageFilter.GaussianBlur(1)),
    "wide blur": lambda mask: mask.filter(PIL.ImageFilter.GaussianBlur(4)),
    "smaller": lambda mask: mask.resize((31, 31), PIL.Image.LANCZOS),
    "larger": lambda mask: mask.resize((150, 150), PIL.Image.BILINEAR),
    "none": lambda mask: mask,
}


@pytest.mark.parametrize("smoothing", SMOOTHINGS)
@pytest.mark.parametrize("colour", [255, RED])
def test_a_smoothed_edge_and_ringing_are_one_class(tmp_path, smoothing, colour):
    mask = SMOOTHINGS[smoothing](painted(np.multiply(0, colour), colour, colour))
    mask.save(tmp_path / "lossy.jpg", quality=50)
    write(tmp_path, [mask, PIL.Image.open(tmp_path / "lossy.jpg")])
    shutil.move(tmp_path / "lossy.jpg", tmp_path / "masks" / "2.jpg")
    shutil.copy(tmp_path / "images" / "0.png", tmp_path / "images" / "2.png")
    for (case, _), file in zip(read_collection(tmp_path).items, sorted(tmp_path.glob("masks/*")), strict=True):
        assert np.array_equal(case.read_mask(mask.size, 0), np.atleast_3d(PIL.Image.open(file)).max(axis=2) > 127)


def test_arrays_are_held_to_the_same_rule(tmp_path):
    np.savez(tmp_path / "a_train.npz", images=np.zeros((1, 48, 48)), masks=REGIONS[None, None] / 2)
    with pytest.raises(ValueError, match="item 0 holds 0.5, 1"):
        check(tmp_path)
    assert check(tmp_path, label="0.5,1")["stats"]["foreground"] == (REGIONS > 0).mean()


def test_doubtful_masks_get_a_warning(tmp_path):
    write(tmp_path / "inverted", [painted(255, 255, 0)])
    with pytest.warns(UserWarning, match="nearly all foreground, such as .*0.png"):
        check(tmp_path / "inverted")
    assert check(tmp_path / "inverted", label=0)["stats"]["foreground"] == (REGIONS == 2).mean()
    for value in (1, 255):
        write(tmp_path / "mixed", [painted(0, 0, value)], reader=f"mask-{value}")
    with pytest.warns(UserWarning, match="One of the readers"):
        check(tmp_path / "mixed", label=1)


def test_a_run_remembers_its_label(tmp_path, capsys):
    data = write(tmp_path / "data", [painted(0, 1, 2)] * 5)
    run = experiment(data, label=(1, 2), **TINY).fit(out=tmp_path / "run", steps=1, batch_size=2)
    said = capsys.readouterr().out
    assert "3 train, 1 val, 1 test" in said and "mask values 1, 2" in said and "First example: " in said
    assert evaluate(run, samples=2) == evaluate(run, samples=2, label="2,1")
    with pytest.raises(ValueError, match="window=lung does not apply"):
        check(data, label=1, window="lung")


DEEP = {
    "plain.tif": lambda path, rgb: tifffile.imwrite(path, rgb),
    "compressed.tif": lambda path, rgb: tifffile.imwrite(path, rgb, compression="lzw", byteorder=">"),
    "planar.tif": lambda path, rgb: tifffile.imwrite(path, rgb.transpose(2, 0, 1), photometric="rgb"),
    "floats.tif": lambda path, rgb: tifffile.imwrite(path, np.float32(rgb) / 65535, photometric="rgb"),
    "alpha.tif": lambda path, rgb: tifffile.imwrite(path, np.dstack([rgb, rgb[..., 0]])),
    "turned.tif": lambda path, rgb: tifffile.imwrite(path, np.rot90(rgb), extratags=[(274, "H", 1, 6)]),
    "plain.png": lambda path, rgb: path.write_bytes(imagecodecs.png_encode(rgb)),
    "alpha.png": lambda path, rgb: path.write_bytes(imagecodecs.png_encode(np.dstack([rgb, rgb[..., 0]]))),
}


@pytest.mark.parametrize("name", DEEP)
def test_colour_keeps_sixteen_bits(tmp_path, name):
    rgb = np.random.default_rng(0).integers(0, 4096, (10, 12, 3), np.uint16)
    DEEP[name](tmp_path / name, rgb)
    assert np.array_equal(np.rint(read_image(tmp_path / name) * 65535), rgb.transpose(2, 0, 1))
    DEEP[name](tmp_path / name, np.stack([REGIONS // 2] * 3, axis=-1).astype(np.uint16))
    assert np.array_equal(read_mask(tmp_path / name).foreground, REGIONS == 2)


@pytest.mark.parametrize("depth", [np.uint8, np.uint16])
@pytest.mark.parametrize("photometric, brightness", [("minisblack", 0), ("miniswhite", 1)])
def test_a_tiff_says_whether_zero_is_black_or_white(tmp_path, depth, photometric, brightness):
    tifffile.imwrite(tmp_path / "a.tif", np.zeros((4, 6), depth), photometric=photometric)
    assert (read_image(tmp_path / "a.tif") == brightness).all()


@pytest.mark.parametrize("largest", [100, stored.LARGEST_STORED])
def test_the_cache_gives_what_the_files_give(tmp_path, monkeypatch, largest):
    monkeypatch.setattr(stored, "LARGEST_STORED", largest)
    write(tmp_path, [painted(0, 0, 1).crop((0, 0, 45, 39))] * 2)
    items = pickle.loads(pickle.dumps(read_collection(tmp_path).items))
    for (case, facts), plain in zip(items, list_cases(tmp_path).cases, strict=True):
        assert (case.dtype is None) == (largest == 100)
        assert torch.equal(prepare_image(case, 16, 3)[0], prepare_image(plain, 16, 3)[0])
        assert np.array_equal(case.read_masks((39, 45)), plain.read_masks((39, 45)))
        assert facts.digest == stored.examine(plain.read_image(), plain.read_masks((39, 45))).digest


def test_files_are_decoded_again_only_after_a_change(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINLAB_CACHE", str(tmp_path / "cache"))
    data = write(tmp_path / "data", [painted(0, 0, 1)] * 3)
    (data / "masks" / "2.png").write_bytes(b"damaged")
    first = check(data)
    (data / "notes.txt").write_text("not data")
    with monkeypatch.context() as patch:
        patch.setattr(PIL.Image, "open", None)
        assert check(data) == first and len(first["skipped"]) == 1
        in_use = read_collection(data)
    (entry,) = cache_entries()
    assert entry.source == str(data) and not remove_unless_in_use(entry) and in_use.items

    painted(0, 1, 1).save(data / "masks" / "2.png")
    assert check(data)["stats"]["foreground"] > first["stats"]["foreground"]
