"""Every layout and file format gives the same cases, and what is wrong is named."""

import shutil

import numpy as np
import PIL.Image
import pytest

from trainlab.recipes.segmentation.commands import check, experiment
from trainlab.recipes.segmentation.data import read_collection
from trainlab.recipes.segmentation.synthetic import draw_lesion

RANDOM = np.random.RandomState(0)
LESIONS = [draw_lesion(RANDOM, size=32) for _ in range(20)]


def save(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, array)
    else:
        PIL.Image.fromarray(array).save(path, quality=95)


def split_of(n):
    return "train" if n < 16 else "val" if n < 18 else "test"


def write_tree(root, suffix=".png", patient="LIDC-IDRI-{:04}/nodule-0"):
    for n, (image, masks) in enumerate(LESIONS):
        home = root / patient.format(n // 2)
        save(home / "images" / f"slice-{n}.png", image)
        for reader, mask in enumerate(masks):
            save(home / f"mask-{reader}" / f"slice-{n}{suffix}", mask.astype(np.uint8) * 255)


def write_legacy(root):
    for n, (image, masks) in enumerate(LESIONS):
        home = root / ("training" if n < 18 else "testing") / str(n % 18)
        save(home / f"image_{n}.png", image)
        for reader, mask in enumerate(masks):
            save(home / f"label{reader}_.png", mask)


def write_arrays(root, readers_last=False):
    for n, (image, masks) in enumerate(LESIONS):
        save(root / split_of(n) / "images" / f"{n}.npy", image / 255 - 0.5)
        save(root / split_of(n) / "labels" / f"{n}.npy", (masks.transpose(1, 2, 0) if readers_last else masks) * 1.0)


def write_archives(root, patients=range(20)):
    for split in ("train", "val", "test"):
        chosen = [n for n in range(20) if split_of(n) == split]
        images, masks = (np.stack([LESIONS[n][k] for n in chosen]) for k in (0, 1))
        np.savez(root / f"lesions_{split}.npz", images=images, masks=masks, patient=[patients[n] for n in chosen])


WRITERS = {
    "tree": write_tree,
    "tree with JPEG masks": lambda root: write_tree(root, suffix=".jpg"),
    "flat multi-annotator": lambda root: write_tree(root, patient=""),
    "legacy": write_legacy,
    "npy": write_arrays,
    "npy, readers last": lambda root: write_arrays(root, readers_last=True),
    "npz": write_archives,
}


def litter(root):
    """Upper-case names, and what operating systems leave behind."""
    for path in sorted(root.rglob("*"), reverse=True):
        if path.is_dir():
            for name in (".DS_Store", "Thumbs.db", "notes.txt"):
                (path / name).write_bytes(b"junk")
        else:
            path.with_name(f"._{path.name}").write_bytes(b"junk")
        path.rename(path.with_name(path.name.upper()))
    save(root / "__MACOSX" / "images" / "a.png", LESIONS[0][0])


@pytest.mark.parametrize("dirty", [False, True])
@pytest.mark.parametrize("layout", WRITERS)
def test_layouts_read_alike(tmp_path, layout, dirty):
    WRITERS[layout](tmp_path)
    if dirty:
        litter(tmp_path)
    collection = read_collection(tmp_path)
    assert not collection.problems and collection.stats()["splits"] == {"train": 16, "val": 2, "test": 2}
    found = sorted(((c.read_image()[0], c.read_masks((32, 32))) for c, _ in collection.items), key=lambda p: p[0].sum())
    for (image, masks), expected in zip(found, sorted(LESIONS, key=lambda pair: pair[0].sum()), strict=True):
        assert np.allclose(image, expected[0] / 255, atol=1e-6) and np.array_equal(masks, expected[1])


@pytest.mark.parametrize("patient", ["LIDC-IDRI-{:04}/nodule-0", "export/study/person {}"])
def test_splits_keep_patients_apart(tmp_path, patient):
    write_tree(tmp_path, patient=patient)
    splits = {}
    for case, _ in read_collection(tmp_path).items:
        splits.setdefault(case.image.parents[1], set()).add(case.split)
    assert len(splits) == 10 and all(len(found) == 1 for found in splits.values())


def test_a_patient_in_two_given_splits_is_refused(tmp_path):
    write_archives(tmp_path, patients=[*range(19), 3])
    with pytest.raises(ValueError, match="Patient 3 is in both"):
        experiment(tmp_path)


def test_ms_mri_has_four_channels_two_readers_and_no_validation_split(tmp_path):
    for n, (image, masks) in enumerate(LESIONS):
        split = "train" if n < 18 else "test"
        save(
            tmp_path / split / "images" / f"image_{n}.npy", np.stack([image / 255 * k / 4 - 0.5 for k in (1, 2, 3, 4)])
        )
        save(tmp_path / split / "labels" / f"label_{n}.npy", masks[:2])
    setup = experiment(tmp_path, image_size=32)
    assert (setup.recipe.config.channels, len(setup.train), len(setup.valid)) == (4, 16, 2)
    assert np.allclose(setup.valid[0]["image"][3], LESIONS[16][0] / 255, atol=1e-6)
    assert np.array_equal(setup.valid[0]["readers"], LESIONS[16][1][:2])


HOME = "LIDC-IDRI-0002/nodule-0"
FAULTS = {
    "missing mask": (write_tree, f"{HOME}/mask-1/slice-4.png", lambda p: p.unlink(), "missing", 19),
    "missing reader": (write_tree, f"{HOME}/mask-3", shutil.rmtree, "uneven_readers", 18),
    "missing image": (write_tree, f"{HOME}/images", lambda p: (p / "slice-4.png").unlink(), "no image", 19),
    "mis-sized mask": (
        write_tree,
        f"{HOME}/mask-1/slice-4.png",
        lambda p: save(p, LESIONS[0][0][:9] > 0),
        "(9, 32)",
        19,
    ),
    "cut file": (write_tree, f"{HOME}/images/slice-4.png", lambda p: p.write_bytes(p.read_bytes()[:99]), "decoded", 19),
    "two of a name": (write_tree, f"{HOME}/mask-0/slice-4.tif", lambda p: save(p, LESIONS[0][0]), "Remove one", 20),
    "missing legacy mask": (write_legacy, "training/3/label2_.png", lambda p: p.unlink(), "missing", 19),
    "missing array": (write_arrays, "train/labels/3.npy", lambda p: p.unlink(), "missing", 19),
    "pickled array": (write_arrays, "train/labels/3.npy", lambda p: np.save(p, np.array([{}])), "plain NumPy", 19),
    "NaN": (write_arrays, "train/images/3.npy", lambda p: np.save(p, np.full((32, 32), np.nan)), "NaN", 19),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_listed_by_check_and_stops_training(tmp_path, fault):
    write, place, spoil, reason, usable = FAULTS[fault]
    write(tmp_path)
    spoil(tmp_path / place)
    report = check(tmp_path)
    said = " ".join(report["skipped"][0].values())
    assert report["examples"] == usable and place in said and reason in said
    with pytest.raises(ValueError, match=place):
        experiment(tmp_path)


def test_readers_may_differ_on_request(tmp_path):
    write_tree(tmp_path / "data")
    for patient in range(0, 10, 3):
        shutil.rmtree(tmp_path / f"data/LIDC-IDRI-{patient:04}/nodule-0/mask-3")
    assert check(tmp_path / "data", uneven_readers=True)["stats"]["readers"] == [3, 4]
    assert len(experiment(tmp_path / "data", uneven_readers=True, strategy="all_annotations").train) < 4 * 16


def test_damaged_archives_and_unknown_folders_are_explained(tmp_path):
    with pytest.raises(ValueError, match="no layout"):
        check(tmp_path)
    np.savez(tmp_path / "a_train.npz", x=np.zeros(3))
    with pytest.raises(ValueError, match="needs 'images'"):
        check(tmp_path)
    (tmp_path / "a_train.npz").write_bytes((tmp_path / "a_train.npz").read_bytes()[:100])
    with pytest.raises(ValueError, match="a_train.npz is damaged"):
        check(tmp_path)


def test_real_archives(real_data):
    report = check(real_data / "segmentation")
    assert report["stats"]["splits"] == {"train": 3000, "val": 300, "test": 290} and not report["skipped"]
    masks = np.concatenate([np.load(file)["masks"] for file in real_data.glob("segmentation/*.npz")])
    assert report["stats"]["foreground"] == pytest.approx(masks.mean()) and report["stats"]["patients"] == 707


@pytest.mark.parametrize("folder, pattern, examples", [("lidc_slices", "mask-*/*", 139), ("legacy_jpg", "label*", 28)])
def test_real_picture_files(real_data, folder, pattern, examples):
    root = real_data / "segmentation" / folder
    report = check(root)
    foreground = np.mean([np.asarray(PIL.Image.open(file)) > 127 for file in root.rglob(pattern)])
    assert (report["examples"], report["skipped"]) == (examples, [])
    assert report["stats"]["foreground"] == pytest.approx(foreground)
