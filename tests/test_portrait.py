"""The portrait recipe: its stages, its layouts and its commands."""

from fractions import Fraction

import numpy as np
import PIL.Image
import pytest
import torch
from toys import assert_same_run

import trainlab as tl
from trainlab.blocks.layers import count_parameters
from trainlab.recipes.portrait import faces, video
from trainlab.recipes.portrait.commands import check, evaluate, experiment, prepare, sample
from trainlab.recipes.portrait.config import Config
from trainlab.recipes.portrait.landmarks import Topology
from trainlab.recipes.portrait.people import read_people
from trainlab.recipes.portrait.recipe import Portrait
from trainlab.recipes.portrait.scoring import personalise
from trainlab.recipes.portrait.synthetic import drawn_face

TINY = dict(image_size=32, motion_widths=(4, 4), warp_widths=(4, 4), warp_ups=1, hidden=2, critic_widths=(4, 4))
TINY |= dict(source_widths=(2,) * 4, decoder_widths=(4, 4, 2, 2), identity="random", identity_layer=0, identity_size=16)
TINY |= dict(identity_width=4, perceptual="random", perceptual_layers=0, inner_steps=2, support=2)
FACES = [[drawn_face(person, 4 * frame, 32) for frame in range(4)] for person in range(4)]


def write_folders(root):
    for person, frames in enumerate(FACES):
        for name in ("imgs", "ldmks"):
            (root / f"p{person}" / name).mkdir(parents=True)
        for n, (picture, landmarks) in enumerate(frames):
            picture.save(root / f"p{person}/imgs/{n:08}.png")
            np.save(root / f"p{person}/ldmks/{n:08}_ldmk.npy", landmarks)
    return root


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("people"))


@pytest.fixture(scope="module")
def trained(data, tmp_path_factory):
    return experiment(data, **TINY).fit(out=tmp_path_factory.mktemp("run"), steps=2, batch_size=2, warmup=0)


def stage_of(run, name):
    return run.path / "stages" / name


def test_layouts_read_alike(data, tmp_path):
    arrays = {
        "frames": [[np.asarray(f[0]) for f in own] for own in FACES],
        "landmarks": [[f[1] for f in own] for own in FACES],
    }
    np.savez(tmp_path / "faces.npz", **arrays)
    original = write_folders(tmp_path / "original")
    (original / "p0/imgs/00000000.png").rename(original / "src_p0.PNG")
    (original / "p0/ldmks/00000000_ldmk.npy").rename(original / "src_p0_ldmk.npy")
    (original / "p1/imgs").rename(original / "p1/Imgs")
    (original / "p2/imgs/._00000001.png").write_bytes(b"\0")
    (original / "src_map_dict.pkl").write_bytes(b"never opened")
    found = [read_people(path, Topology.face_mesh()) for path in (data, tmp_path / "faces.npz", original)]
    assert len({one.fingerprint(one.people) for one in found}) == 1 and not any(one.problems for one in found)


def test_check_names_what_is_unusable(call, tmp_path):
    write_folders(tmp_path)
    (tmp_path / "p0/ldmks/00000001_ldmk.npy").unlink()
    np.save(tmp_path / "p1/ldmks/00000002_ldmk.npy", 32 * FACES[1][2][1])
    np.save(tmp_path / "p2/ldmks/00000000_ldmk.npy", np.full((478, 2), np.nan))
    for n in range(3):
        (tmp_path / f"p3/imgs/{n:08}.png").unlink()
    report = call("check", "portrait", "--data", tmp_path, "--json")
    expected = {"p0/imgs/00000001.png": "missing", "p1/imgs/00000002.png": "pixels", "p2/imgs/00000000.png": "no face"}
    for item, (place, reason) in zip(
        report["skipped"], (expected | {"p3/imgs/00000003.png": "only one"}).items(), strict=True
    ):
        assert item["place"].endswith(place) and reason in item["reason"]
    assert report["examples"] == 9 and "too many" in call(
        "train", "portrait", "--data", tmp_path, "--out", tmp_path / "run", status=2
    )


def test_the_stages_follow_each_other_and_resume_in_the_right_one(data, trained, tmp_path, monkeypatch, capsys):
    warp, full = (tl.Run(stage_of(trained, name)) for name in ("warp", "full"))
    assert (full.settings["init_from"], trained.settings["init_from"]) == (str(warp.path), str(full.path))
    assert "train/critic/loss" in full.history and [p.path.suffix for p in full.previews()] == [".png", ".gif"]
    assert [run.load().generator.decoder.seed.normalised for run in (full, trained)] == [True, False]

    def stop_in_full(self, notes, after_step=Portrait.after_step):
        after_step(self, notes)
        if self.config.stage == "full":
            tl.Run(tmp_path / "stages" / "full").stop()

    settings = dict(out=tmp_path, steps=2, batch_size=2, warmup=0)
    with monkeypatch.context() as patch:
        patch.setattr(Portrait, "after_step", stop_in_full)
        stopped = experiment(data, **TINY).fit(**settings)
    assert (stopped.path.name, stopped.status, stopped.step) == ("full", "stopped", 1)
    resumed = experiment(data, **TINY).fit(**settings)
    assert "warp already has 2 steps" in capsys.readouterr().out
    assert_same_run(tl.Run(stage_of(resumed, "full")), full)
    assert_same_run(resumed, trained)


@pytest.mark.parametrize("stage", ["warp", "meta", "adapt"])
def test_each_other_stage_resumes_bit_for_bit(data, trained, tmp_path, stage):
    def fit(name, steps):
        start = None if stage == "warp" else stage_of(trained, "full")
        setup = experiment(data, **TINY, stage=stage, init_from=start, person="p3", adversarial_weight=1)
        return setup.fit(out=tmp_path / name, steps=steps, batch_size=2, schedule="constant", valid_every=1)

    fit("resumed", 1)
    assert_same_run(fit("resumed", 2), fit("whole", 2))


def test_two_processes_with_one_task_each_equal_one_with_both(data, trained, tmp_path, one_thread):
    def fit(processes):
        setup = experiment(data, **TINY, stage="meta", init_from=stage_of(trained, "full"), adversarial_weight=1)
        return setup.fit(out=tmp_path / str(processes), steps=2, processes=processes, log_every=1)

    one, two = fit(1), fit(2)
    columns = ["train/loss", "train/grad_norm", "train/critic/loss", "train/critic/grad_norm"]
    assert np.allclose(one.history[columns], two.history[columns], rtol=1e-3) and one.history[columns].gt(0).all(
        axis=None
    )
    torch.testing.assert_close(one.weights(), two.weights(), atol=1e-5, rtol=1e-4)


def test_accumulated_equals_whole_batch_in_both_phases(data, trained, tmp_path):
    def fit(micro_batch):
        setup = experiment(data, **TINY, stage="full", init_from=stage_of(trained, "full"))
        pairs = [setup.valid[n] for n in range(4)]
        return tl.fit(
            setup.recipe,
            pairs,
            out=tmp_path / str(micro_batch),
            steps=2,
            batch_size=4,
            micro_batch=micro_batch,
            lr=1e-4,
        )

    columns = ["train/loss", "train/grad_norm", "train/critic/loss", "train/critic/grad_norm"]
    assert np.allclose(fit(4).history[columns], fit(3).history[columns], rtol=1e-3)


def test_personalising_as_a_function_and_as_a_run(call, data, trained, tmp_path):
    model, person = trained.load(), read_people(data, Topology.face_mesh()).people[3]
    adapted, scores = personalise(model, person, steps=10)
    assert scores["after"] != scores["before"] and personalise(adapted, person, steps=1)[1]["before"] == scores["after"]
    assert all(torch.equal(value, model.state_dict()[name]) for name, value in trained.weights().items())

    words = ["--stage", "adapt", "--init-from", trained.path, "--steps", 2, "--perceptual", "random", "--out", tmp_path]
    assert "--person" in call("train", "portrait", "--data", data, *words, status=2)
    after = call("train", "portrait", "--data", data / "p3", *words, "--json")["metrics"]["valid/l1"]
    assert "full stage" in call(
        "train", "portrait", "--data", data, *words, "--init-from", stage_of(trained, "warp"), status=2
    )
    found = call("eval", tmp_path, "--data", data, "--json")
    assert found["l1"] == pytest.approx(after, abs=1e-5) and found["baseline"]["before"] == pytest.approx(
        scores["before"], abs=1e-4
    )


def test_eval_scores_held_out_people(call, trained):
    scores = call("eval", trained.path, "--adapt-steps", 1, "--json")
    pictures = np.stack([picture for picture, _ in FACES[3]]) / 255
    assert scores["baseline"]["copy"] == pytest.approx(np.abs(pictures[:, None] - pictures).mean() * 4 / 3, abs=1e-5)
    assert scores["baseline"]["affine"] < scores["baseline"]["copy"] and (scores["people"], scores["examples"]) == (
        1,
        12,
    )
    assert min(scores[name] for name in ("l1", "psnr", "eye_error", "mouth_error", "l1_adapted")) > 0


@pytest.fixture
def stand_in(monkeypatch):
    """A detector that finds the first drawn face in any picture that is not blank."""
    monkeypatch.setattr(faces, "detector", lambda: lambda picture: FACES[0][0][1] if np.ptp(picture) > 30 else None)


def write_clip(path):
    frames = [FACES[0][0][0].resize((64, 64))] * 4
    video.write_video(path, [*frames[:2], PIL.Image.new("RGB", (64, 64)), *frames[2:]], Fraction(12))
    return path


def test_sample_writes_a_marked_video_at_the_drivers_rate(call, data, trained, tmp_path, stand_in, monkeypatch):
    monkeypatch.setattr("trainlab.recipes.portrait.recipe.perceptual_network", None)
    words = ["sample", trained.path, "--source", data / "p1/imgs/00000000.png", "--out", tmp_path, "--json"]
    report = call(*words, "--data", write_clip(tmp_path / "driver.MP4"))
    frames, rate = video.read_video(tmp_path / "generated.mp4")
    assert (len(list(frames)), rate, report["frames_without_a_face"]) == (5, 12, [2])
    assert b"Generated by a model" in (tmp_path / "generated.mp4").read_bytes()

    seen = []
    monkeypatch.setattr(Portrait, "animate", lambda self, batch, _: seen.append(batch["landmarks"]) or batch["picture"])
    for motion in ("absolute", "relative"):
        assert call(*words, "--data", data / "p2", "--motion", motion)["examples"] == 4
    driver = np.stack([landmarks for _, landmarks in FACES[2]])
    assert np.allclose(seen[0], driver) and np.allclose(seen[1], FACES[1][0][1] + driver - driver[0], atol=1e-6)
    assert sample(trained, tmp_path / "own")["examples"] == 4


def test_prepare_crops_faces_and_calls_them_model_labelled(tmp_path, stand_in):
    (tmp_path / "raw" / "one").mkdir(parents=True)
    for n, picture in enumerate([FACES[0][0][0], FACES[0][0][0], PIL.Image.new("RGB", (9, 9))]):
        picture.save(tmp_path / "raw" / "one" / f"{n}.JPG")
    write_clip(tmp_path / "raw" / "two.mp4")
    report = prepare(tmp_path / "out", tmp_path / "raw", image_size=48)
    assert report["examples"] == 6 and report["stats"]["landmarks"].startswith("model-labelled")
    assert sorted(item["place"].rpartition("/")[2] for item in report["skipped"]) == ["2.JPG", "two.mp4, frame 2"]
    people = read_people(tmp_path / "out", Topology.face_mesh()).people
    picture, landmarks = people[1].frames[0].read()
    assert (
        people[1].rate == "12"
        and picture.getpixel(tuple((48 * landmarks[[13, 14]].mean(axis=0)).astype(int).tolist()))[1] < 100
    )


def test_stored_identities_and_the_identity_loss(data, tmp_path):
    write_folders(tmp_path / "data")
    with pytest.raises(ValueError, match="_id.npy"):
        experiment(tmp_path / "data", **TINY | {"identity": "stored"}, stage="full")
    for person in range(4):
        np.save(tmp_path / f"data/src_p{person}_id.npy", 7 * np.eye(5)[person][None])
    setup = experiment(tmp_path / "data", **TINY | {"identity": "stored"}, stage="full")
    assert setup.train[1]["identity"].tolist() == [0, 1, 0, 0, 0]
    assert evaluate(setup.fit(out=tmp_path / "a", steps=1, batch_size=1))["l1"] > 0

    run = experiment(data, **TINY, stage="full", identity_weight=20).fit(
        out=tmp_path / "b", steps=1, batch_size=2, precision="bf16"
    )
    assert "train/identity" in run.history and "train/skipped" not in run.history


def test_the_paper_preset_has_the_published_sizes():
    with torch.device("meta"):
        recipe = Portrait(Config(stage="full"), Topology.face_mesh())
    parts = (recipe.generator.warp, recipe.generator.source, recipe.generator.decoder, recipe.critics)
    assert [*map(count_parameters, parts)] == [10_466_880 + 74_812_803, 3_437_632, 41_495_061, 2_758_849]


def test_real_faces_and_the_default_topology(real_data):
    report = check(real_data / "portrait" / "orl_faces.npz")
    assert (report["examples"], report["skipped"], report["stats"]["splits"]) == (
        400,
        [],
        {"train": 28, "val": 4, "test": 8},
    )
    ours, theirs = Topology.face_mesh(), Topology.read(real_data / "portrait" / "face_mesh_topology.npz")
    for name, points in vars(ours).items():
        assert {frozenset(np.ravel(p)) for p in points} == {frozenset(np.ravel(p)) for p in getattr(theirs, name)}


def test_mediapipe_finds_the_known_landmarks(real_data):
    pytest.importorskip("mediapipe", reason="the faces extra is not installed")
    with np.load(real_data / "portrait" / "orl_faces.npz") as stored:
        picture, known = PIL.Image.fromarray(stored["frames"][0, 0]).convert("RGB"), stored["landmarks"][0, 0]
    assert (
        np.abs(faces.detector()(picture) - known).mean() < 0.02
        and faces.detector()(PIL.Image.new("RGB", (99, 99))) is None
    )
