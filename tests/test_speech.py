"""The speech recipe: its layouts, its vocoders and its commands."""

import json
import shutil
import sys
import tracemalloc
import zipfile
from unittest import mock

import matplotlib
import numpy as np
import pytest
import soundfile
import torch
import yaml
from toys import assert_close_weights, assert_same_run, snapshot

from trainlab.blocks.layers import count_parameters
from trainlab.recipes.speech.audio import resample
from trainlab.recipes.speech.commands import check, evaluate, experiment, prepare, sample
from trainlab.recipes.speech.manifests import Manifest
from trainlab.recipes.speech.mels import Mels, tokens_in
from trainlab.recipes.speech.synthetic import say
from trainlab.recipes.speech.vocoders import load_vocoder

TINY = dict(width=48, heads=2, depths=(1, 1, 1, 1, 0), sample_steps=2)
CLIPS = [
    (f"{voice}/{word}{take}{voice}.wav", voice, f"{word} | again", say(word, voice, take)[0])
    for voice in ("high", "low")
    for word in ("ai", "oi", "uea")
    for take in range(2)
]


def ids_of(wave):
    return " ".join(str(n % 9) for n in range(tokens_in(len(wave), 8000)))


ROWS = "".join(f"en|{path}|{text}|{ids_of(wave)}|{voice}\n" for path, voice, text, wave in CLIPS)
TABLE = "Path\tSpeaker\tText\ttokens\n" + "".join(f"{p}\t{v}\t{t}\t{ids_of(wave)}\n" for p, v, t, wave in CLIPS)


def write_audio(root):
    for path, _, _, wave in CLIPS:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(root / path, wave, 8000)
    return root


def with_list(root, content, name="list.txt"):
    (write_audio(root) / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root / name


def contents(data):
    clips = experiment(data, **TINY).train.data.clips
    return clips.fingerprint, [clips.notes(n).text for n in clips.split("all")]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = write_audio(tmp_path_factory.mktemp("speakers"))
    for path, _, text, _ in CLIPS:
        (root / path).with_suffix(".txt").write_text(text)
    return root


@pytest.fixture(scope="module")
def trained(folders, tmp_path_factory):
    return experiment(folders, **TINY, clusters=8).fit(out=tmp_path_factory.mktemp("run"), steps=2, batch_size=4)


ALIKE = {
    "unfinished.txt": ROWS[:-1],
    "windows.txt": "\ufeff" + ROWS.replace("\n", "\r\n\r\n").replace("/", "\\").replace(".wav", ".WAV"),
    "wide.txt": ROWS.encode("utf-16"),
    "table.tsv": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "table.CSV": "\n" + TABLE.replace("\t", ","),
}


@pytest.mark.parametrize("name", ALIKE)
def test_lists_as_people_save_them_read_alike(tmp_path, name):
    expected = contents(with_list(tmp_path / "clean", ROWS))
    assert contents(with_list(tmp_path / "other", ALIKE[name], name)) == expected == contents(tmp_path / "other")
    assert expected[1] == [text for _, _, text, _ in CLIPS]


def test_audio_in_a_zip_or_folder_of_the_same_name(tmp_path):
    expected = contents(with_list(tmp_path / "clean", ROWS))
    for name in ("unpacked", "packed"):
        (tmp_path / f"{name}.tsv").write_text(TABLE)
    write_audio(tmp_path / "unpacked")
    with zipfile.ZipFile(tmp_path / "packed.zip", "w") as archive:
        for path, *_ in CLIPS:
            archive.write(tmp_path / "unpacked" / path, path)
    assert contents(tmp_path / "unpacked.tsv") == expected == contents(tmp_path / "packed.tsv")


def test_each_splits_list_has_its_own_audio(tmp_path):
    for split, seconds in dict(train=0.25, test=0.5).items():
        (tmp_path / split).mkdir()
        soundfile.write(tmp_path / split / "0.wav", CLIPS[-1][3][: int(8000 * seconds) - 800], 8000)
        (tmp_path / f"{split}.tsv").write_text("path\ttext\n0.wav\tword\n")
    assert check(tmp_path)["stats"]["seconds"] == pytest.approx(0.55)


def test_separate_files_give_the_manifests_rows_and_their_own_references(tmp_path):
    expected = contents(
        with_list(tmp_path / "one", "".join(row.rpartition("|")[0] + "\n" for row in ROWS.splitlines()))
    )
    with_list(tmp_path, "\n".join(f"{path}|{text}" for path, _, text, _ in reversed(CLIPS)), "transcripts.txt")
    with_list(tmp_path, "\n".join(f"{path}\t{ids_of(wave)}" for path, *_, wave in CLIPS), "tokens.txt")
    assert contents(tmp_path) == expected == contents(tmp_path / "transcripts.txt")

    (tmp_path / "refs.pkl").touch()
    with pytest.raises(ValueError, match="refs.pkl is a pickle"):
        check(tmp_path)
    soundfile.write(tmp_path / "voice.flac", CLIPS[0][3][:1600], 8000)
    (tmp_path / "refs.json").write_text(json.dumps({path: ["voice.flac"] for path, *_ in CLIPS}))
    train = experiment(tmp_path, **TINY, references=2).train
    assert len(train) == 10 and [len(mel) for mel in train[3]["references"]] == [20, 20]


def test_any_rate_channels_and_format(tmp_path):
    wave = CLIPS[0][3]
    for name, rate in {"a.wav": 8000, "b.FLAC": 44_100, "c.ogg": 48_000, "d.mp3": 22_050}.items():
        soundfile.write(tmp_path / name, np.stack([resample(wave, 8000, rate)] * 2, axis=1), rate)
    assert check(tmp_path)["stats"]["seconds"] == pytest.approx(4 * len(wave) / 8000, abs=0.01)
    clips = experiment(tmp_path, **TINY).train.data.clips
    assert all((clips.mel(n).exp() - clips.mel(0).exp()).norm() < 0.2 * clips.mel(0).exp().norm() for n in (1, 2, 3))


def test_bad_rows_are_listed_and_a_few_are_skipped(call, tmp_path, capfd):
    path, _, _, wave = CLIPS[0]
    (tmp_path / "cut.wav").write_bytes(b"RIFF")
    bad = {
        f"en|gone.wav|x|{ids_of(wave)}": "does not exist",
        f"en|cut.wav|x|{ids_of(wave)}": "damaged",
        f"en|{path}|x|{ids_of(wave)} 10000": "token 10000 is out of range",
        f"en|{path}|x|1 2 3": "do not match its duration",
        f"en|{path}|x|": "no tokens",
        "just words": "too few fields",
    }
    report = call("check", "speech", "--data", with_list(tmp_path, ROWS + "\n" + "\n".join(bad)), "--json")
    assert report["examples"] == 12 and report["stats"]["seconds"] == pytest.approx(
        sum(len(c[3]) for c in CLIPS) / 8000
    )
    for line, (item, reason) in enumerate(zip(report["skipped"], bad.values(), strict=True), start=14):
        assert item["place"].endswith(f"list.txt, line {line}") and reason in item["reason"]
    assert "too many" in call("train", "speech", "--data", tmp_path / "list.txt", "--out", tmp_path / "run", status=2)

    assert len(experiment(with_list(tmp_path, ROWS + next(iter(bad))), **TINY).train) == 10
    assert "Skipping 1 unusable" in capfd.readouterr().out


def test_a_long_manifest_is_not_held_in_memory(tmp_path):
    (tmp_path / "list.txt").write_text("".join(f"en|{n}.wav|text|{'1 ' * 100}\n" for n in range(100_000)))
    tracemalloc.start()
    manifest = Manifest(tmp_path / "list.txt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(manifest), manifest[99_999].audio) == (100_000, "99999.wav") and peak < 30 * len(manifest)


def test_prepare_makes_tokens_and_leaves_the_recordings_alone(call, folders, tmp_path):
    before = snapshot(folders)
    report = call("prepare", "speech", "--data", folders, "--out", tmp_path / "a", "--clusters", 8, "--json")
    assert snapshot(folders) == before and report["stats"]["speakers"] == 2
    assert report["stats"]["tokens"] == sum(tokens_in(len(wave), 8000) for *_, wave in CLIPS)
    setup = experiment(tmp_path / "a", **TINY)
    assert setup.train.fingerprint == experiment(folders, **TINY, clusters=8).train.fingerprint
    assert "already holds files" in call("prepare", "speech", "--data", folders, "--out", folders, status=2)

    np.save(tmp_path / "centres.npy", np.stack([np.full(26, 1e3), np.zeros(26)]))
    assert set(experiment(folders, **TINY, centres=tmp_path / "centres.npy").train[0]["tokens"].tolist()) == {1}
    np.save(tmp_path / "centres.npy", np.zeros((2, 1280)))
    assert "1280 dimensions" in call(
        "check", "speech", "--data", folders, "--centres", tmp_path / "centres.npy", status=2
    )


def test_a_run_resumes_exactly_and_ignores_the_process_count(folders, tmp_path):
    def fit(name, steps, **more):
        settings = dict(batch_size=4, micro_batch=2, schedule="constant", warmup=0, lr=1e-4, valid_every=3)
        setup = experiment(folders, **TINY, dropout=0.1, crop_seconds=0.3)
        return setup.fit(out=tmp_path / name, steps=steps, **settings, **more)

    whole = fit("whole", 6)
    fit("resumed", 3)
    assert_same_run(fit("resumed", 6, workers=1), whole)
    assert_close_weights(fit("two", 6, processes=2), whole)


def test_previews_and_scores(call, trained):
    assert [preview.path.suffix for preview in trained.previews()] == [".png", ".wav"] * 2
    scores = call("eval", trained.path, "--split", "all", "--samples", 2, "--json")
    baseline = scores["baseline"]
    assert baseline["token_mean"] < baseline["global_mean"] < scores["mel_l1"] < scores["mel_l1_single"]
    assert baseline["flow_gaussian"] < baseline["flow_zero"] == pytest.approx(2, abs=0.15) and scores["flow_loss"] > 1.6
    assert scores["speaker_accuracy"] + scores["source_speaker"] == pytest.approx(baseline["speaker_real"]) == 1


def test_sample_says_a_clip_in_a_voice(call, trained, tmp_path):
    soundfile.write(tmp_path / "new clip.flac", resample(say("aio", "mid", 0)[0], 8000, 16_000), 16_000)
    sounds = []
    for voice in ("low", "high"):
        soundfile.write(tmp_path / "voice.wav", *say("eu", voice, 0))
        call(
            "sample",
            trained.path,
            "--data",
            tmp_path / "new clip.flac",
            "--voice",
            tmp_path / "voice.wav",
            "--out",
            tmp_path,
        )
        sounds.append(soundfile.read(tmp_path / "new clip-as-voice.generated.wav")[0])
    assert len(sounds[0]) == pytest.approx(len(say("aio", "mid", 0)[0]), abs=240) and not np.allclose(
        *sounds, atol=1e-3
    )
    assert (tmp_path / "new clip-as-voice.generated.png").is_file() and sample(trained, tmp_path / "own")[
        "examples"
    ] == 1
    (tmp_path / "voice.wav").write_text("no audio")
    assert "voice.wav: it is damaged" in call(
        "sample", trained.path, "--voice", tmp_path / "voice.wav", "--out", tmp_path, status=2
    )


def test_a_warm_start_keeps_the_centres(folders, trained, tmp_path):
    assert experiment(folders, **TINY, init_from=trained.path).recipe.codebook.digest == trained.load().codebook.digest
    prepare(tmp_path / "other", folders, clusters=7)
    with pytest.raises(ValueError, match="other tokens"):
        experiment(tmp_path / "other", **TINY, init_from=trained.path)


def test_a_run_on_given_tokens_says_that_it_cannot_make_more(tmp_path):
    run = experiment(with_list(tmp_path, ROWS), **TINY).fit(
        out=tmp_path / "run", steps=1, batch_size=1, precision="bf16"
    )
    assert sample(run, tmp_path / "out", data=tmp_path / "list.txt", limit=2)["examples"] == 2
    with pytest.raises(ValueError, match="cannot make any"):
        sample(run, tmp_path / "out", data=tmp_path / CLIPS[0][0])


def test_tokens_from_a_speech_model_and_a_recogniser_as_judge(folders, trained, tmp_path):
    import transformers as hf

    (tmp_path / "vocab.json").write_text(json.dumps({k: n for n, k in enumerate(["<pad>", "<unk>", *"|AEIOUGN"])}))
    hf.Wav2Vec2Processor(
        hf.Wav2Vec2FeatureExtractor(), hf.Wav2Vec2CTCTokenizer(tmp_path / "vocab.json")
    ).save_pretrained(tmp_path)
    sizes = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=1, intermediate_size=8, conv_dim=[4] * 7)
    hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(vocab_size=10, **sizes)).save_pretrained(tmp_path)

    setup = experiment(folders, **TINY, features=tmp_path, layer=1, clusters=5)
    assert setup.recipe.codebook.centres.shape == (5, 16) and len(setup.train[0]["tokens"].unique()) > 1
    with pytest.raises(ValueError, match="--layer 2 or less"):
        prepare(tmp_path / "out", folders, features=tmp_path)
    scores = evaluate(trained, samples=1, judge=str(tmp_path))
    assert scores["word_accuracy"] in (0.5, 1) and scores["baseline"]["word_accuracy_real"] in (0.5, 1)  # "again"


def test_vocos_from_a_folder(tmp_path):
    from vocos import Vocos

    parts = {
        "feature_extractor": (
            "feature_extractors.MelSpectrogramFeatures",
            dict(sample_rate=8000, n_fft=256, hop_length=80, n_mels=40),
        ),
        "backbone": ("models.VocosBackbone", dict(input_channels=40, dim=8, intermediate_dim=8, num_layers=1)),
        "head": ("heads.ISTFTHead", dict(dim=8, n_fft=256, hop_length=80, padding="center")),
    }
    settings = {name: {"class_path": f"vocos.{kind}", "init_args": sizes} for name, (kind, sizes) in parts.items()}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(settings))
    theirs = Vocos.from_hparams(tmp_path / "config.yaml").eval()
    torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")

    mels, wave = Mels(8000, 256, 80, 40, "vocos"), torch.from_numpy(CLIPS[0][3])
    torch.testing.assert_close(mels(wave).T, theirs.feature_extractor(wave), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(
        load_vocoder(str(tmp_path), mels)(mels(wave)), theirs(wave[None])[0], atol=1e-3, rtol=1e-3
    )
    with pytest.raises(ValueError, match="Train with --mel-style vocos"):
        load_vocoder(str(tmp_path), Mels(8000, 256, 80, 40))


def test_bigvgan_from_a_folder(tmp_path):
    settings = dict(sampling_rate=24_000, n_fft=1024, win_size=1024, hop_size=256, num_mels=100, fmin=0, fmax=None)
    settings |= dict(upsample_rates=[16, 16], upsample_kernel_sizes=[32, 32], upsample_initial_channel=8, resblock="1")
    settings |= dict(
        resblock_kernel_sizes=[3], resblock_dilation_sizes=[[1]], activation="snakebeta", snake_logscale=True
    )
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="Train with --rate 24000 --fft 1024 --hop 256 --bins 100"):
        load_vocoder(str(tmp_path), Mels(8000, 256, 80, 40))

    bigvgan = pytest.importorskip("bigvgan", reason="the bigvgan extra is not installed")
    theirs, wave = bigvgan.BigVGAN(bigvgan.AttrDict(settings)).eval(), torch.from_numpy(CLIPS[0][3])
    torch.save({"generator": theirs.state_dict()}, tmp_path / "bigvgan_generator.pt")
    mel = bigvgan.get_mel_spectrogram(wave[None], theirs.h)
    torch.testing.assert_close(Mels()(wave).T, mel[0], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(load_vocoder(str(tmp_path), Mels())(mel[0].T), theirs(mel).flatten())


def test_importing_bigvgan_leaves_matplotlibs_backend_alone(tmp_path):
    """A stand-in does what the real package does when it is imported."""
    (tmp_path / "bigvgan.py").write_text("import matplotlib\nmatplotlib.use('Agg')\nraise SystemExit('imported')")
    settings = dict(sampling_rate=24_000, n_fft=1024, win_size=1024, hop_size=256, num_mels=100, fmin=0, fmax=None)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    backend, use = matplotlib.get_backend(), matplotlib.use
    try:
        matplotlib.use("svg")
        with mock.patch.dict(sys.modules), mock.patch("sys.path", [str(tmp_path), *sys.path]):
            sys.modules.pop("bigvgan", None)
            with pytest.raises(SystemExit, match="imported"):
                load_vocoder(str(tmp_path), Mels())
        assert matplotlib.get_backend() == "svg" and matplotlib.use is use
    finally:
        use(backend)


def test_the_paper_preset_builds_the_published_network_and_takes_a_step(tmp_path):
    for n in range(3):
        soundfile.write(tmp_path / f"{n}.wav", *say("aiouea" * 2, "low", n))
    setup = experiment(tmp_path, "paper", valid_seconds=0.5, reference_frames=50)
    item, before = setup.train[0], setup.recipe.net.trunk.out.weight.clone()
    assert count_parameters(setup.recipe) == 71_912_036 and (item["mel"].shape, len(item["tokens"])) == ((187, 100), 99)
    run = setup.fit(out=tmp_path / "run", steps=1, batch_size=1, workers=0)
    assert not torch.equal(setup.recipe.net.trunk.out.weight, before)
    shutil.rmtree(run.path)  # a gigabyte


def test_real_digits(real_data):
    report = check(real_data / "speech" / "digits.tsv")
    samples = sum(int(row.split()[-1]) for row in (real_data / "speech" / "digits.tsv").read_text().splitlines()[1:])
    assert (report["examples"], report["skipped"], report["stats"]["seconds"]) == (
        900,
        [],
        pytest.approx(samples / 8000),
    )
    assert report["stats"]["splits"] == {"train": 540, "val": 60, "test": 300}


def test_real_sentences_through_the_24_khz_path(real_data, tmp_path):
    setup = experiment(real_data / "speech" / "sentences.tsv", "paper", **TINY | dict(width=112), clusters=50)
    assert {tuple(setup.train[n]["mel"].shape) for n in range(len(setup.train))} == {(187, 100)}
    run = setup.fit(out=tmp_path / "run", steps=2, batch_size=2, workers=0)
    sample(run, tmp_path / "out", limit=1)
    sound = soundfile.info(next((tmp_path / "out").glob("*.wav")))
    assert sound.samplerate == 24_000 and sound.frames % 256 == 0 and 2 < sound.duration < 9
