"""Portrait's data: the times and the pixel aspect of videos, the cache, and what `check` reports."""

import hashlib
import pickle
import struct
from fractions import Fraction

import av
import numpy as np
import PIL.Image
import pytest
import torch
from test_portrait import FACES, TINY, write_folders

from trainlab.blocks.cache import cache_entries, remove_unless_in_use
from trainlab.blocks.vision import RandomFeatures
from trainlab.recipes.portrait import faces, identities, layouts, stored, video
from trainlab.recipes.portrait.commands import check, evaluate, experiment, prepare, sample
from trainlab.recipes.portrait.data import Gallery
from trainlab.recipes.portrait.landmarks import Topology
from trainlab.recipes.portrait.people import check_people, read_people

MESH = Topology.face_mesh()
SOUND = {".mpg": "mp2", ".avi": "pcm_s16le"}
EVEN, UNEVEN = np.arange(8) / 25, np.array([0, 1, 2, 3, 10, 11, 14, 15]) / 25


def record(
    path, times, codec="h264", rate=25, *, pictures=None, aspect=None, turn=0, mirror=False, sound=None, tick=None
):
    """A video whose frames start at `times`, with a second of silence from the time `sound`."""
    pictures = pictures or [PIL.Image.new("RGB", (64, 48), (40 + 20 * n,) * 3) for n in range(len(times))]
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate)
        stream.width, stream.height = pictures[0].size
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.time_base = tick = tick or 1 / Fraction(rate)
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        if turn or mirror:
            stream.set_display_rotation(turn, hflip=mirror)
        if sound is not None:
            audio = container.add_stream(SOUND.get(path.suffix, "aac"), 48_000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 48_000), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts, silence.time_base = 48_000, round(48_000 * sound), Fraction(1, 48_000)
            container.mux([*audio.encode(silence), *audio.encode()])
        for time, picture in zip(times, pictures, strict=True):
            frame = av.VideoFrame.from_image(picture)
            frame.pts, frame.time_base = round(time / tick), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def times_of(path):
    """When each frame starts and when the video ends, as a player sees it."""
    with av.open(str(path)) as container:
        return [frame.time for frame in container.decode(video=0)] + [container.duration / av.time_base]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRAINLAB_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def finds_bright_shapes(monkeypatch):
    """A detector that fits a drawn face's landmarks to whatever is not black."""
    points = FACES[0][0][1][MESH.used]
    unit = ((FACES[0][0][1] - points.min(axis=0)) / np.ptp(points, axis=0)).clip(0, 1)

    def detect(picture):
        box = picture.convert("L").point(lambda value: value > 30).getbbox()
        return box and (box[:2] + unit * np.subtract(box[2:], box[:2])) / picture.size

    monkeypatch.setattr(faces, "detector", lambda: detect)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    data = write_folders(tmp_path_factory.mktemp("people"))
    return experiment(data, **TINY, stage="warp").fit(out=tmp_path_factory.mktemp("run"), steps=1, batch_size=2)


@pytest.mark.parametrize(
    "name, codec",
    [("a.mp4", "h264"), ("a.mov", "mpeg4"), ("a.mkv", "h264"), ("a.webm", "libvpx"), ("a.mts", "h264")]
    + [("a.avi", "h264"), ("a.avi", "mpeg4"), ("a.avi", "mjpeg"), ("a.mpg", "mpeg2video")],
)
def test_times_are_read_from_each_container(tmp_path, name, codec):
    sound = None if codec == "libvpx" else 0
    steady = video.read_timing(record(tmp_path / name, np.arange(8) / 30, codec, 30, sound=sound))
    assert steady.is_steady and steady.rate == 30 and len(steady.durations) == 8
    if codec != "mpeg2video":  # which stamps only some of such small frames
        times = [*UNEVEN, 0.64, 0.68, 0.72]
        uneven = video.read_timing(record(tmp_path / name, times[:-1], codec, sound=sound))
        assert not uneven.is_steady and uneven.times == pytest.approx(times, abs=0.002)


@pytest.mark.parametrize("name, codec", [("a.h264", "h264"), ("a.mpg", "h264"), ("a.m2v", "mpeg2video")])
def test_frames_without_timestamps_come_at_the_streams_rate(tmp_path, name, codec):
    timing = video.read_timing(record(tmp_path / name, np.arange(8) / 24, codec, 24))
    assert timing.is_steady and timing.rate == 24 and len(timing.durations) == 8


def test_joined_recordings_follow_each_other(tmp_path):
    (tmp_path / "both.ts").write_bytes(2 * record(tmp_path / "one.ts", EVEN).read_bytes())
    assert video.read_timing(tmp_path / "both.ts").times == pytest.approx(np.arange(17) / 25)


@pytest.mark.parametrize(
    "times, sound, expected",
    [
        (UNEVEN, None, [*UNEVEN, 0.64]),
        (EVEN + 3, None, [*EVEN, 0.32]),  # the clock's start means nothing
        (EVEN + 3, 3, [*EVEN, 0.32]),
        (EVEN + 0.6, 0, [0, *EVEN[1:] + 0.6, 0.92]),  # the first face waits for the picture to start
        (EVEN, 0.2, [*EVEN, 0.32]),
    ],
)
def test_sample_keeps_the_drivers_times(run, tmp_path, finds_bright_shapes, times, sound, expected):
    report = sample(run, tmp_path, data=record(tmp_path / "driver.mp4", times, sound=sound, tick=Fraction(1, 600)))
    assert times_of(report["video"]) == pytest.approx(expected, abs=0.001)
    assert report["examples"] / report["fps"] == pytest.approx(expected[-1])


def test_rounded_timestamps_and_fps_give_a_constant_rate(run, tmp_path, finds_bright_shapes):
    rate = Fraction(30_000, 1001)
    rounded = sample(run, tmp_path, data=record(tmp_path / "a.mkv", np.arange(8) / float(rate), rate=rate))
    assert video.read_video(rounded["video"])[1] == rate
    even = sample(run, tmp_path, data=record(tmp_path / "b.mkv", UNEVEN), fps=10)
    assert times_of(even["video"]) == pytest.approx(np.arange(9) / 10)


def test_a_prepared_driver_keeps_its_times(run, tmp_path, finds_bright_shapes):
    (tmp_path / "raw/ann").mkdir(parents=True)
    shades = [PIL.Image.new("RGB", (64, 48), colour) for colour in ("white", "black", "white", "white")]
    record(tmp_path / "raw/ann/1.mp4", UNEVEN)
    record(tmp_path / "raw/ann/2.mp4", np.arange(4) / 10, rate=10, pictures=shades)
    record(tmp_path / "raw/bob.mp4", EVEN)
    report = prepare(tmp_path / "faces", tmp_path / "raw", image_size=32)
    assert (report["examples"], report["stats"]["people"], report["stats"]["clips"]) == (19, 2, 3)
    assert (tmp_path / "faces/bob/video.json").read_text() == '{"rate": "25"}'

    (tmp_path / "faces/ann/imgs/00000001.png").unlink()
    made = sample(run, tmp_path, data=tmp_path / "faces", person="ann")["video"]
    assert times_of(made) == pytest.approx([0, *UNEVEN[2:], 0.64, 0.84, 0.94, 1.04], abs=0.001)
    (tmp_path / "faces/bob/video.json").write_text('{"rate": 0}')
    with pytest.raises(ValueError, match="bob/video.json needs a rate"):
        check(tmp_path / "faces")


def squeezed(aspect):
    """What a camera with such pixels stores of a bright square whose top left corner is red."""
    picture = PIL.Image.new("RGB", (192, 96))
    picture.paste("white", (72, 24, 120, 72))
    picture.paste("red", (72, 24, 88, 40))
    return picture.resize((round(192 / aspect), 96))


@pytest.mark.parametrize(
    "name, aspect, turn",
    [("a.mp4", Fraction(2), 0), ("a.mkv", Fraction(3, 4), 0), ("a.mts", Fraction(4, 3), 0), ("a.mp4", Fraction(2), 90)],
)
def test_pixels_that_are_not_square(tmp_path, finds_bright_shapes, name, aspect, turn):
    path = record(tmp_path / name, EVEN, pictures=[squeezed(aspect)] * 8, aspect=aspect, turn=turn)
    frame = next(video.read_video(path)[0])
    assert frame.width / frame.height == (0.5 if turn else 2)

    prepare(tmp_path / "faces", path, image_size=64)
    crop, landmarks = read_people(tmp_path / "faces", MESH).people[0].frames[0].read()
    left, top, right, bottom = crop.convert("L").point(lambda value: value > 30).getbbox()
    assert right - left == pytest.approx(bottom - top, abs=3)
    assert 64 * np.r_[landmarks.min(axis=0), landmarks.max(axis=0)] == pytest.approx([left, top, right, bottom], abs=2)
    assert crop.getpixel((left + 6, bottom - 6 if turn else top + 6))[1] < 80  # the red corner


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
def test_a_mirrored_video_is_shown_as_a_player_shows_it(tmp_path, turn):
    picture = PIL.Image.new("RGB", (64, 48))
    picture.paste("white", (0, 0, 32, 16))
    path = record(tmp_path / "a.mp4", EVEN, pictures=[picture] * 8, turn=turn, mirror=True)
    expected = np.fliplr(np.rot90(np.asarray(picture, int), turn // 90))
    assert np.abs(np.asarray(next(video.read_video(path)[0])) - expected).mean() < 3


def record_noise(path, codec):
    pixels = np.random.default_rng(0).integers(0, 255, (75, 12, 16, 3), dtype=np.uint8)
    pictures = [PIL.Image.fromarray(one).resize((64, 48)) for one in pixels]
    return record(path, np.arange(75) / 25, codec, pictures=pictures)


@pytest.mark.filterwarnings("ignore:.*damaged frames")
@pytest.mark.parametrize("name, codec", [("a.mkv", "h264"), ("a.webm", "libvpx"), ("a.avi", "mpeg4")])
def test_a_video_that_was_cut_short_is_no_shorter_video(tmp_path, name, codec):
    content = record_noise(path := tmp_path / name, codec).read_bytes()
    assert len(list(video.read_video(path)[0])) == 75
    middle = len(content) // 2
    path.write_bytes(content[: content.index(b"00dc", middle) if name == "a.avi" else middle])  # between two frames
    with pytest.raises(ValueError, match=rf"{name} is damaged: it breaks off after 1\.\d of its 3\.0 s"):
        list(video.read_video(path)[0])


def test_a_glitch_gets_a_warning(tmp_path):
    content = record_noise(path := tmp_path / "a.avi", "mpeg4").read_bytes()
    inside = content.index(b"00dc", len(content) // 2) + 100  # past the header of one frame
    path.write_bytes(content[:inside] + bytes(100) + content[inside + 100 :])
    with pytest.warns(UserWarning, match="a.avi has damaged frames"):
        assert len(list(video.read_video(path)[0])) == 75


def test_sound_may_outlast_the_picture(tmp_path):
    path = record(tmp_path / "a.mkv", EVEN, sound=0.5)
    assert len(list(video.read_video(path)[0])) == 8


def test_the_aspect_may_be_in_the_container_or_the_stream_alone(tmp_path):
    content = record(path := tmp_path / "a.mp4", EVEN, aspect=Fraction(2)).read_bytes()

    def size_with(box):
        path.write_bytes(content.replace(b"pasp" + struct.pack(">II", 2, 1), box))
        return next(video.read_video(path)[0]).size

    assert b"pasp" in content and size_with(b"free" + bytes(8)) == (128, 48)
    assert size_with(b"pasp" + struct.pack(">II", 3, 2)) == (96, 48)
    with pytest.raises(ValueError, match="pixel aspect of 9000"):
        size_with(b"pasp" + struct.pack(">II", 9000, 1))


def write_archive(path):
    frames, landmarks = ([[np.asarray(face[part]) for face in own] for own in FACES] for part in (0, 1))
    np.savez(path, frames=np.array(frames)[:, :, :, 4:, 0], landmarks=landmarks)  # grey, and not square
    return path


@pytest.mark.parametrize("layout, room", [("folders", 10**6), ("folders", 10_000), ("archive", 0)])
def test_the_cache_gives_the_same_examples(tmp_path, monkeypatch, layout, room):
    monkeypatch.setattr(stored, "MOST_PIXEL_BYTES", room)
    data = write_archive(tmp_path / "faces.npz") if layout == "archive" else write_folders(tmp_path)
    if layout == "folders":
        (data / "p0/Thetas").mkdir()
        np.save(data / "p0/Thetas/00000002_theta.npy", np.arange(6.0).reshape(2, 3))
        np.save(data / "p0/imgs/00000001_ldmk.npy", FACES[0][1][1])
        (data / "p0/ldmks/00000001_ldmk.npy").unlink()
        for n in range(3):
            (data / f"p1/imgs/{n:08}.png").write_bytes(b"damaged")
    direct, kept = check_people(*layouts.list_people(data), MESH, 2), read_people(data, MESH)
    assert (kept.problems, kept.digests, kept.stats()) == (direct.problems, direct.digests, direct.stats())
    ours, theirs = (Gallery(pickle.loads(pickle.dumps(one.people)), MESH, 16) for one in (kept, direct))
    for person, number in np.ndindex(len(direct.people), 4):
        torch.testing.assert_close(ours.view(person, number), theirs.view(person, number), atol=0, rtol=0)
    (entry,) = cache_entries()
    assert entry.source == str(data) and not remove_unless_in_use(entry)
    if layout == "folders":
        assert ours.view(0, 2)["theta"][1, 2] == 5 and 0 < (entry.folder / "pixels.bin").stat().st_size <= room


def test_the_fingerprint_is_of_pixels_landmarks_and_alignments(tmp_path):
    collection = read_people(write_folders(tmp_path), MESH)
    frames = b"".join(picture.tobytes() + points.tobytes() + layouts.UPRIGHT.tobytes() for picture, points in FACES[0])
    expected = hashlib.sha256(hashlib.sha256(frames).digest()).hexdigest()[:16]
    assert collection.fingerprint(collection.people[:1]) == expected


@pytest.mark.parametrize("layout", ["folders", "archive"])
def test_a_later_start_reads_and_embeds_nothing(tmp_path, monkeypatch, layout):
    data = write_archive(tmp_path / "faces.npz") if layout == "archive" else write_folders(tmp_path)
    first = experiment(data, **TINY, stage="warp")
    for name in ("read_picture", "read_array", "_in_archive"):
        monkeypatch.setattr(layouts, name, None)
    monkeypatch.setattr(stored, "read_picture", None)
    run = first.fit(out=tmp_path / "run", steps=1, batch_size=2)  # beside the data, which does not change it
    assert check(data)["examples"] == 16 and evaluate(run)["l1"] > 0
    monkeypatch.setattr(identities, "pooled", None)
    later = experiment(data, **TINY, stage="full")
    assert later.train.fingerprint == first.train.fingerprint
    torch.testing.assert_close(later.valid[0], first.valid[0], atol=0, rtol=0)


def test_any_change_to_the_files_or_the_topology_is_seen(tmp_path):
    home = write_folders(tmp_path) / "p0"

    def add_source():
        FACES[2][0][0].save(tmp_path / "src_p0.png")
        np.save(tmp_path / "src_p0_ldmk.npy", FACES[2][0][1])

    changes = [
        lambda: None,
        lambda: FACES[1][0][0].save(home / "imgs/00000000.png"),
        lambda: np.save(home / "ldmks/00000001_ldmk.npy", FACES[1][1][1]),
        lambda: np.save(home / "imgs/00000001_theta.npy", np.ones((2, 3))),
        lambda: (home / "imgs/00000003.png").unlink(),
        add_source,
    ]
    seen = set()
    for change in changes:
        change()
        collection = read_people(home, MESH)
        seen.add(collection.fingerprint(collection.people))
    assert len(seen) == len(changes)
    np.save(tmp_path / "src_p0_id.npy", np.ones(3))
    assert read_people(home, MESH).people[0].identity == tmp_path / "src_p0_id.npy"
    larger = Topology.face_mesh()
    larger.lips = np.array([500])
    assert not read_people(home, larger).people


def test_cached_identities_follow_the_frames_the_sizes_and_the_weights(tmp_path):
    kept = read_people(write_folders(tmp_path), MESH).people
    direct, embedder = layouts.list_people(tmp_path)[1], RandomFeatures(0)

    def assert_same(image_size, size):
        found = [identities.raw_identities(Gallery(one, MESH, image_size), embedder, size) for one in (kept, direct)]
        torch.testing.assert_close(*found, atol=0, rtol=0)

    for sizes in [(32, 16), (32, 16), (16, 16), (32, 8)]:
        assert_same(*sizes)
    embedder.filters[0].data.mul_(2)
    assert_same(32, 16)
    del kept[0].frames[0], direct[0].frames[0]
    assert_same(32, 16)
    assert len(cache_entries()) == 1 + 5


def test_training_goes_on_where_the_cache_cannot_be_written(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRAINLAB_CACHE", str(tmp_path / "file"))
    assert len(experiment(write_folders(tmp_path), **TINY, stage="warp").train) == 8
    assert "without the cache" in capsys.readouterr().out


def test_check_and_training_say_what_they_found(tmp_path, capsys):
    stats = check(write_folders(tmp_path))["stats"]
    assert (stats["people"], stats["clips"], stats["splits"]) == (4, 4, {"train": 2, "val": 1, "test": 1})
    assert stats["first"].endswith("p0/imgs/00000000.png: person 'p0', split 'train', size '32x32', landmarks 478")
    experiment(tmp_path, **TINY, stage="warp")
    printed = capsys.readouterr().out
    assert all(text in printed for text in (stats["layout"], stats["first"], "4 clip", "2 train, 1 val, 1 test"))
    assert "PERSON/imgs" in stats["layout"] and "NPZ" in check(write_archive(tmp_path / "a.npz"))["stats"]["layout"]
