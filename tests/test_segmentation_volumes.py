"""NIfTI and DICOM in every layout give the same slices, and samples go back onto the original's grid."""

import shutil
import sys

import nibabel
import numpy as np
import PIL.Image
import pydicom
import pytest
from pydicom.dataset import Dataset

from trainlab.blocks.cache import cache_entries
from trainlab.recipes.segmentation.commands import check, evaluate, experiment, sample
from trainlab.recipes.segmentation.data import read_collection
from trainlab.recipes.segmentation.recipe import Segmentation

TINY = dict(image_size=16, width=4, multipliers=(1,), latent_widths=(2,), respacing="2")
# Columns run to the patient's left, rows to the back and slices to the head, as a scanner has them.
AFFINE = np.array([[-0.5, 0, 0, 30], [0, -0.8, 0, 40], [0, 0, 3, -12], [0, 0, 0, 1]])
TURN = [[2, -1], [0, 1], [1, -1]]


def hounsfield(patient):
    """(slices, rows, columns). The lesion is what is above 500."""
    return np.random.default_rng(patient).integers(-500, 500, (3, 16, 12)).astype(np.int16) * 2


def lesion(patient):
    return (hounsfield(patient) > 500).astype(np.uint8)


def nifti(path, slices, affine=AFFINE, turn=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(slices.T, affine)
    nibabel.save(image.as_reoriented(turn) if turn else image, path)


def group(**attributes):
    (dataset := Dataset()).update(attributes)
    return dataset


def dicom(path, pixels, patient, kind="MONOCHROME2", **attributes):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset = group(SOPClassUID=pydicom.uid.CTImageStorage, Modality="CT", PatientID=f"P{patient}")
    dataset.update({"SeriesInstanceUID": f"1.2.{patient + 1}", **attributes})
    dataset.set_pixel_data(pixels.astype(np.uint16), kind, 16)
    dataset.save_as(path, enforce_file_format=True)


PLANE = dict(ImageOrientationPatient=[1, 0, 0, 0, 1, 0], PixelSpacing=[0.8, 0.5])


def series(folder, patient, names=("b.dcm", "c.dcm", "a.dcm"), is_mask=False, **more):
    for n, name in enumerate(names):
        slope = 1 + n % 2
        pixels = lesion(patient)[n] if is_mask else (hounsfield(patient)[n] + 1024) // slope
        where = dict(ImagePositionPatient=[-30, -40, 3 * n - 12], InstanceNumber=-n, **PLANE)
        dicom(folder / name, pixels, patient, RescaleSlope=slope, RescaleIntercept=-1024, **where, **more)


def flat(root, n):
    nifti(root / "images" / f"img{n}.nii.gz", hounsfield(n))
    nifti(root / "labels" / f"label{n}.NII", lesion(n), turn=TURN)


def scaled_and_turned(root, n):
    image = nibabel.Nifti1Image((hounsfield(n).T + 1024) // 2, AFFINE).as_reoriented(TURN)
    image.header.set_slope_inter(2, -1024)
    nifti(root / f"p{n}" / "mask-a" / "ct.nii.gz", lesion(n).astype(np.float32))
    (root / f"p{n}" / "images").mkdir()
    nibabel.save(image, root / f"p{n}" / "images" / "ct.nii.gz")


def decathlon(root, n, ending=""):
    nifti(root / "imagesTr" / f"lung_{n:03}{ending}.nii.gz", hounsfield(n))
    nifti(root / "imagesTs" / f"lung_9{n}{ending}.nii.gz", hounsfield(9))
    nifti(root / "labelsTr" / f"lung_{n:03}.nii.gz", lesion(n))


def qubiq(root, n):
    nifti(root / f"case{n}-1" / "image.nii.gz", hounsfield(n), turn=TURN)
    nifti(root / f"case{n}-1" / "task01_seg01.nii.gz", lesion(n), turn=TURN)


def kits(root, n):
    nifti(root / f"case_{n:05}" / "imaging.nii.gz", hounsfield(n))
    nifti(root / f"case_{n:05}" / "segmentation.nii.gz", lesion(n))


def series_with_nifti(root, n):
    series(root / f"p{n}" / "images", n, names=("IM9", "IM10", "1.2.840.1"))
    dicom(root / f"p{n}" / "images" / "outline.dcm", lesion(n)[0], n, Modality="SEG")
    nifti(root / f"p{n}" / "masks" / "drawn.nii.gz", lesion(n), turn=TURN)


def series_folders(root, n):
    series(root / "images" / f"{n}" / "study", n)
    nifti(root / "masks" / f"{n}.nii.gz", lesion(n))


def two_series(root, n):
    series(root / f"p{n}" / "images", n)
    series(root / f"p{n}" / "masks", n, names=("a.dcm", "b.dcm", "c.dcm"), is_mask=True)


def files_with_pictures(root, n):
    series(root / "images", n, names=[f"{n}{letter}.dcm" for letter in "bca"])
    (root / "masks").mkdir(exist_ok=True)
    for letter, mask in zip("bca", lesion(n), strict=True):
        PIL.Image.fromarray(mask * 255).save(root / "masks" / f"{n}{letter}.png")


def enhanced(root, n):
    order, shared = [2, 0, 1], group(PlaneOrientationSequence=[group(**PLANE)], PixelMeasuresSequence=[group(**PLANE)])
    shared.PixelValueTransformationSequence = [group(RescaleSlope=1, RescaleIntercept=-1024)]
    frames = [group(PlanePositionSequence=[group(ImagePositionPatient=[-30, -40, 3 * k - 12])]) for k in order]
    groups = dict(SharedFunctionalGroupsSequence=[shared], PerFrameFunctionalGroupsSequence=frames)
    dicom(root / "images" / f"{n}.dcm", hounsfield(n)[order] + 1024, n, **groups)
    nifti(root / "masks" / f"{n}.nii.gz", lesion(n))


LAYOUTS = [flat, scaled_and_turned, decathlon, qubiq, kits]
LAYOUTS += [series_with_nifti, series_folders, two_series, files_with_pictures, enhanced]


def written(root, layout, patients=3):
    for n in range(patients):
        layout(root, n)
    return root


def pixels_of(collection):
    cases = [case for case, _ in collection.items]
    return np.array([case.read_image() for case in cases]), np.array([case.read_masks(()) for case in cases])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_slices(tmp_path, layout):
    collection = read_collection(written(tmp_path, layout))
    assert not collection.problems and collection.window == "ct"
    images, masks = pixels_of(collection)
    assert np.allclose(images[:, 0], np.concatenate([hounsfield(n) for n in range(3)]) / 2000 + 0.5, atol=1e-4)
    assert np.array_equal(masks[:, 0], np.concatenate([lesion(n) for n in range(3)]))
    splits = np.reshape([case.split for case, _ in collection.items], (3, 3))
    assert (splits == splits[:, :1]).all() and set(splits[:, 0]) == {"train", "val", "test"}


def test_windows(tmp_path):
    written(tmp_path / "ct", flat, 1)
    mean = check(tmp_path / "ct", window="40,400")["stats"]["intensity"]["mean"]
    assert mean == pytest.approx(((hounsfield(0) + 160) / 400).clip(0, 1).mean(), abs=1e-4)
    for gain in (1, 9):
        nifti(tmp_path / "mr" / "images" / f"{gain}.nii", (hounsfield(0) + 1000) * gain)
        nifti(tmp_path / "mr" / "masks" / f"{gain}.nii", lesion(0))
    images = pixels_of(collection := read_collection(tmp_path / "mr"))[0]
    assert collection.window == "percentile" and np.allclose(images[:3], images[3:], atol=1e-4) and images.max() == 1


def test_an_inverted_radiograph_without_a_position(tmp_path):
    for n, (kind, sign) in enumerate({"MONOCHROME2": 1, "MONOCHROME1": -1}.items()):
        dicom(tmp_path / "images" / f"{n}.dcm", 2000 + sign * hounsfield(0)[0], n, kind, Modality="DX")
        (tmp_path / "masks").mkdir(exist_ok=True)
        PIL.Image.fromarray(lesion(0)[0]).save(tmp_path / "masks" / f"{n}.png")
    images, masks = pixels_of(read_collection(tmp_path))
    assert np.allclose(*images, atol=1e-4) and images[masks].min() > images[~masks].max()


def test_a_patient_is_known_by_the_header_or_the_name(tmp_path):
    for n in range(4):
        series(tmp_path / "dicom" / f"visit{n}" / "images", n, PatientID=f"P{n // 2}")
        nifti(tmp_path / "dicom" / f"visit{n}" / "masks" / "m.nii", lesion(n))
        for folder, slices in {"images": hounsfield(n), "masks": lesion(n)}.items():
            nifti(tmp_path / "nifti" / folder / f"patient{n // 2}_frame{n}.nii", slices)
    assert [check(tmp_path / kind)["stats"]["patients"] for kind in ("dicom", "nifti")] == [2, 2]
    for split, visit in {"train": "visit0", "test": "visit1"}.items():
        shutil.move(tmp_path / "dicom" / visit, tmp_path / "given" / split / visit)
    with pytest.raises(ValueError, match="Patient ID P0 is in both"):
        check(tmp_path / "given")


@pytest.mark.parametrize("image_shape", [(16, 12), (16, 12, 1), (16, 12, 4), (4, 16, 12), (16, 12, 1, 4)])
def test_qubiq_has_tasks_and_single_slices(tmp_path, image_shape):
    for folder in ("Training/case01", "Training/case02", "Validation/case03"):
        nifti(tmp_path / "tumor" / folder / "image.nii.gz", np.random.default_rng(0).random(image_shape).T, np.eye(4))
        for task, reader in np.ndindex(2, 3):
            nifti(
                tmp_path / "tumor" / folder / f"task0{task + 1}_seg0{reader + 1}.nii.gz", lesion(task)[0].T, np.eye(4)
            )
    with pytest.raises(ValueError, match="task 1, 2.*--task"):
        check(tmp_path)
    stats = check(tmp_path, task=2)["stats"]
    assert (stats["readers"], stats["splits"]) == ([3], {"train": 2, "val": 1})
    assert stats["foreground"] == lesion(1)[0].mean() and stats["shapes"] == {
        f"{4 if 4 in image_shape else 1}x12x16": 3
    }
    shutil.copytree(tmp_path / "tumor", tmp_path / "kidney")
    with pytest.raises(ValueError, match="several data sets: kidney, tumor"):
        check(tmp_path, task=1)


SHIFTED = AFFINE + np.outer([0, 0, 3, 0], [0, 0, 0, 1])
FAULTS = {
    "shifted": (flat, "labels/label1.NII", lambda p: nifti(p, lesion(1), SHIFTED), "origin [30.0, 40.0, -9.0]"),
    "no affine to speak of": (flat, "labels/label1.NII", lambda p: nifti(p, lesion(1), np.eye(4)), "image's affine"),
    "cropped": (flat, "labels/label1.NII", lambda p: nifti(p, lesion(1)[:2]), "shape (12, 16, 2)"),
    "one-hot": (flat, "labels/label1.NII", lambda p: nifti(p, np.stack([lesion(1)] * 2)), "2 values in each voxel"),
    "cut short": (flat, "images/img1.nii.gz", lambda p: p.write_bytes(p.read_bytes()[:300]), "cannot be decoded"),
    "no mask": (decathlon, "labelsTr/lung_001.nii.gz", lambda p: p.unlink(), "missing"),
    "no picture": (files_with_pictures, "masks/1c.png", lambda p: p.unlink(), "missing"),
    "cut slice": (two_series, "p1/images/a.dcm", lambda p: p.write_bytes(p.read_bytes()[:-99]), "cannot be decoded"),
    "repeated slice": (two_series, "p1/masks", lambda p: shutil.copy(p / "a.dcm", p / "d.dcm"), "evenly spaced"),
    "second series": (series_folders, "images/1", lambda p: series(p / "other", 7), "Give each series a folder"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_does_not_fit_is_named(tmp_path, fault):
    layout, place, spoil, reason = FAULTS[fault]
    spoil(written(tmp_path, layout, 2) / place)
    report = check(tmp_path)
    assert (
        report["examples"] == 3 and place in report["skipped"][0]["place"] and reason in report["skipped"][0]["reason"]
    )


def test_a_gap_among_numbered_channels_is_named(tmp_path):
    for n, channels in enumerate([(0, 1), (0, 2)]):
        nifti(tmp_path / "labelsTr" / f"lung_{n}.nii.gz", lesion(n))
        for channel in channels:
            nifti(tmp_path / "imagesTr" / f"lung_{n}_{channel:04}.nii.gz", hounsfield(n))
    (problem,) = check(tmp_path)["skipped"]
    assert "lung_1" in problem["place"] and "_0001 is missing" in problem["reason"]


def test_a_missing_package_is_not_remembered_as_a_bad_file(tmp_path, monkeypatch):
    written(tmp_path, flat, 2)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"^This needs .*trainlab\[medical\]"):
        patch.setitem(sys.modules, "nibabel", None)
        check(tmp_path)
    assert check(tmp_path)["examples"] == 6


class Thresholding(Segmentation):
    """Marks what is above 500 Hounsfield units under the window 500,1000, so that a misplaced voxel shows."""

    def generate(self, batch, n=None, **_):
        return (batch["image"][:, :1] > 0.5005).float().expand(-1, n or 1, -1, -1)


def test_samples_are_volumes_on_the_original_grid(tmp_path):
    data, scan = written(tmp_path / "data", flat), np.dstack([hounsfield(5), hounsfield(6)])[..., :16]
    run = experiment(data, recipe=Thresholding, window="500,1000", **TINY).fit(out=tmp_path / "run", steps=1)
    nifti(tmp_path / "new" / "turned.nii.gz", scan, turn=TURN)
    nifti(tmp_path / "new" / "plane.nii", scan[0])
    for n, pixels in enumerate(scan):
        where = dict(ImagePositionPatient=[-30, -40, 3 * n - 12], RescaleSlope=1, RescaleIntercept=-1024, **PLANE)
        dicom(tmp_path / "new" / "series" / f"{9 - n}", pixels + 1024, 5, **where)
    assert sample(run, tmp_path / "out", data=tmp_path / "new", samples=2, into=Thresholding)["examples"] == 7

    originals = {name: nibabel.load(next(tmp_path.glob(f"new/{name}.*"))) for name in ("turned", "plane")}
    for name, original in (originals | {"series": nibabel.Nifti1Image(scan.T, AFFINE)}).items():
        for file in ("mask-1", "vote", "mean"):
            result = nibabel.load(tmp_path / "out" / name / f"{file}.nii.gz")
            assert np.allclose(result.affine, original.affine) and np.allclose(result.get_qform(), original.affine)
            assert np.array_equal(result.get_fdata(), original.get_fdata() > 500)
    assert sample(run, tmp_path / "one", split="all", limit=1, samples=2, into=Thresholding)["examples"] == 3


def test_nnunet_channels_and_the_window_that_a_run_chose(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINLAB_CACHE", str(tmp_path / "cache"))
    for ending in ("_0000", "_0001"):
        data = written(tmp_path / "data", lambda root, n, ending=ending: decathlon(root, n, ending))
    run = experiment(data, **TINY).fit(out=tmp_path / "run", steps=1)
    assert (run.load().config.channels, run.load().config.window) == (2, "ct")
    assert evaluate(run, samples=2)["examples"] == 3 and len(cache_entries()) == 1
    assert sample(run, tmp_path / "out", data=data / "imagesTs", samples=2)["examples"] == 9
