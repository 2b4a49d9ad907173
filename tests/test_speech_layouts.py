"""The layouts of public speech corpora, on generated clips."""

import bz2
import csv
import gzip
import io
import json
import lzma
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pandas
import pytest
import soundfile

from trainlab.blocks.cache import cache_entries, remove_unless_in_use
from trainlab.recipes.speech.commands import check, evaluate, experiment, sample
from trainlab.recipes.speech.manifests import Manifest
from trainlab.recipes.speech.sources import open_source

TINY = dict(width=48, heads=2, depths=(1, 1, 1, 1, 0), sample_steps=1, clusters=4)
TEXTS = ["Good morning, all.", '"Stop, she said.', 'He said "no"; I left.', "Él llegó.", "NA", "It is late."]
CLIPS = pandas.DataFrame(
    dict(n=range(6), text=TEXTS, speaker=["0", "1", "2"] * 2, split=["train"] * 3 + ["val", "test", "test"])
)
CLIPS["path"] = [f"wavs/{n}.wav" for n in CLIPS.n]
EXPECTED = [tuple(row) for row in CLIPS[["n", "speaker", "text", "split"]].itertuples(index=False)]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def place(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return Path(path)


def write(path, lines):
    text = "".join((line if isinstance(line, str) else json.dumps(line)) + "\n" for line in lines).encode()
    place(path).write_bytes(gzip.compress(text) if str(path).endswith(".gz") else text)


def tone(n):
    """Half a second, whose pitch tells which clip it is."""
    return 0.3 * np.sin(2 * np.pi * 200 * (n + 1) * np.arange(4000) / 8000)


def clips(pattern="data/wavs/{n}.wav"):
    for row in CLIPS.to_dict("records"):
        soundfile.write(place(pattern.format(**row)), tone(row["n"]), 8000)


def read(data, columns=None):
    """The clip that is heard in each example, and its speaker, text and split."""
    source, found = open_source(data, None, columns), []
    for entry in source.entries():
        assert not entry.problem
        wave, rate = source.read(entry)
        assert len(wave) == 4000
        found.append((round(np.abs(np.fft.rfft(wave)).argmax() / 100) - 1, entry.speaker, entry.text, entry.split))
    return sorted(found)


def without(*names):
    blank = dict(speaker="", text="", split=None)
    return [(n, *(blank[k] if k in names else v for k, v in zip(blank, rest, strict=True))) for n, *rest in EXPECTED]


def rows(pattern, frame=CLIPS):
    return [pattern.format(**row) for row in frame.to_dict("records")]


def libri(root, name):
    for row in CLIPS.itertuples():
        part = dict(train="train-clean-100", val="dev-other", test="test-clean")[row.split]
        folder, stem = Path(root, part, row.speaker, "7"), name.format(row.speaker, row.n)
        yield folder, stem, row
    write(f"{root}/SPEAKERS.TXT", [";ID |SEX| SUBSET |MINUTES| NAME", "0 | F | train-clean-100 | 25.03 | Ann"])
    write(f"{root}/CHAPTERS.TXT", ["7 | 0 | 19.77 | dev-other | 53 | 1023 | Chapter 1 | A House"])
    Path(root, "LICENSE.TXT").write_bytes("© the readers".encode("cp1252"))


def test_librispeech():
    for folder, stem, row in libri("data/LibriSpeech", "{}-7-{:04}"):
        soundfile.write(place(folder / f"{stem}.flac"), tone(row.n), 8000)
        write(folder / f"{row.speaker}-7.trans.txt", [f"{stem} {row.text}"])
    assert read("data") == read("data/LibriSpeech") == EXPECTED and not open_source("data").not_read
    assert read("data/LibriSpeech/test-clean") == without("split")[4:]


def test_vctk_has_its_transcripts_apart_and_keeps_both_microphones_in_one_split():
    for microphone in (1, 2):
        clips(f"data/wav48_silence_trimmed/{{speaker}}/{{speaker}}_{{n:03}}_mic{microphone}.flac")
    for row in CLIPS.itertuples():
        write(f"data/txt/{row.speaker}/{row.speaker}_{row.n:03}.txt", [row.text])
    assert read("data") == sorted(without("split") * 2)
    stats = check("data", **TINY)["stats"]
    assert stats["splits"] == dict(train=8, val=2, test=2) and "also_in_training" not in stats


@pytest.mark.parametrize("member", ["{n}", "{path}"])
def test_files_of_members_give_the_splits_of_one_list(member):
    clips()
    write("data/metadata.csv", rows("{n}|{text}|{text}"))
    for split, frame in CLIPS.groupby("split"):
        write(f"data/{split}.txt", rows(member, frame))
    assert read("data") == without("speaker") and not open_source("data").not_read


def test_held_out_clips_that_are_also_trained_on_are_reported(capsys):
    clips()
    write("data/train.txt", rows("{path}|{text}"))
    write("data/val.txt", rows("{path}|{text}", CLIPS[4:]))
    assert check("data", **TINY)["stats"]["also_in_training"] == 2
    experiment("data", **TINY)
    assert "2 validation or test clip(s) are also training clips" in capsys.readouterr().out


def test_libritts():
    for folder, stem, row in libri("data", "{}_7_000001_{:06}"):
        soundfile.write(place(folder / f"{stem}.wav"), tone(row.n), 8000)
        write(folder / f"{stem}.normalized.txt", [row.text])
        write(folder / f"{stem}.original.txt", ["as printed"])
        if row.n % 2:
            write(folder / f"{row.speaker}_7.trans.tsv", [f"{stem}\tas printed\t{row.text}"])
    write("data/speakers.tsv", ["READER\tGENDER\tSUBSET NAME", "0\tF\ttrain-clean-100\tAnn"])
    assert read("data") == EXPECTED


@pytest.mark.parametrize("row", ["{path}|{speaker}|{text}", "{path}|{text}|{speaker}", "{n}|{speaker}|{text}"])
def test_lists_without_a_header(row):
    clips()
    write("data/list.txt", rows(row))
    assert read("data") == read("data/list.txt") == without("split")


@pytest.mark.parametrize(("row", "lacking"), [("{path}|{speaker}|", []), ("{path}|", ["speaker"])])
def test_vits_filelists(row, lacking):
    clips()
    for split, frame in CLIPS.groupby("split"):
        write(f"data/filelists/own_{split}_filelist.txt", rows(row + "{text}", frame))
        write(f"data/filelists/own_{split}_filelist.txt.cleaned", rows(row + "ɡʊd mɔːnɪŋ.", frame))
    assert read("data") == read("data/filelists") == without(*lacking)
    alone = open_source("data/filelists/own_train_filelist.txt")
    assert alone.not_read == ["own_test_filelist.txt", "own_val_filelist.txt"]


def test_ljspeech():
    clips("data/LJSpeech-1.1/wavs/LJ001-{n:04}.wav")
    write("data/LJSpeech-1.1/metadata.csv", rows("LJ001-{n:04}|{text} 1|{text}"))
    write("data/LJSpeech-1.1/README", ["Each line is like LJ001-0001.wav|text|text"])
    for given in ("data", "data/LJSpeech-1.1", "data/LJSpeech-1.1/metadata.csv"):
        assert read(given) == without("speaker", "split")
    write("data/LJSpeech-1.1/metadata.csv", rows("LJ001-{n:04}|{text}|{text}")[1:] + [f"LJ001-0000|{TEXTS[0]}|"])
    assert read("data") == without("speaker", "split")
    Path("data/LJSpeech-1.1/wavs").rename("data/LJSpeech-1.1/resampled")
    with pytest.raises(ValueError, match="metadata.csv names clips by their ids"):
        open_source("data")


def test_pipes_in_the_transcripts_of_separate_files_are_text():
    clips()
    write("data/texts.txt", rows("{path}|{text}|again"))
    write("data/tokens.txt", rows("{path}\t1 2 3"))
    expected = [(n, "", f"{text}|again", None) for n, text in enumerate(TEXTS)]
    assert read("data") == read("data/texts.txt") == read("data/tokens.txt") == expected


def test_coqui_lists_for_training_and_evaluation():
    clips()
    frame = CLIPS.rename(columns=dict(path="audio_file", speaker="speaker_name"))[
        ["audio_file", "text", "speaker_name"]
    ]
    for name, part in {"metadata": frame, "metadata_train": frame[:3], "metadata_eval": frame[3:4]}.items():
        part.to_csv(f"data/{name}.csv", sep="|", index=False)
    assert read("data") == EXPECTED[:4]


def test_common_voice():
    clips("data/en/clips/voice_{n}.mp3")
    frame = pandas.DataFrame(dict(client_id=CLIPS.speaker, path=rows("voice_{n}.mp3"), sentence=CLIPS.text, segment=""))
    files = dict(
        train=frame[:3], dev=frame[3:4], test=frame[4:], validated=frame, invalidated=frame[:1], other=frame[:0]
    )
    files["clip_durations"] = pandas.DataFrame({"clip": frame.path, "duration[ms]": 500})
    files["reported"] = pandas.DataFrame(dict(sentence=["Hi."], sentence_id=["f3"], reason=["grammar"]))
    for name, part in files.items():
        part.to_csv(f"data/en/{name}.tsv", sep="\t", index=False, quoting=csv.QUOTE_NONE)
    assert read("data/en") == read("data") == EXPECTED and "validated.tsv" in open_source("data/en").not_read
    for split in ("train", "dev", "test"):  # as in the releases that hold only the newest clips
        Path(f"data/en/{split}.tsv").unlink()
    assert read("data/en") == without("split")


SAVE = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.mark.parametrize("suffix", SAVE)
def test_audiofolder(suffix):
    clips("data/{split}/{n}.wav")
    frame = pandas.DataFrame(dict(file_name=rows("{n}.wav"), transcription=CLIPS.text, speaker_id=[0, 1, 2] * 2))
    for split, part in frame.groupby(CLIPS.split):
        SAVE[suffix](part, f"data/{split}/metadata.{suffix}")
    assert read("data") == EXPECTED
    Path(f"data/test/metadata.{suffix}").unlink()
    assert read("data") == EXPECTED[:4] + without("speaker", "text")[4:]
    SAVE[suffix](frame.assign(file_name=rows("{split}/{n}.wav")), f"data/metadata.{suffix}")
    assert read("data") == EXPECTED and f"train/metadata.{suffix}" in open_source("data").not_read


def test_a_list_in_each_speakers_folder():
    clips("data/{speaker}/wavs/{n}.wav")
    for speaker, frame in CLIPS.groupby("speaker"):
        write(f"data/{speaker}/metadata.csv", rows("{n}|{text}", frame))
    assert read("data") == without("split")


def test_parquet_that_holds_its_audio():
    def stored(n):
        soundfile.write(file := io.BytesIO(), tone(n), 8000, format="FLAC")
        return {"bytes": file.getvalue(), "path": f"{n}.flac" if n else None}

    frame = CLIPS.assign(audio=CLIPS.n.map(stored))
    for split, part in frame.groupby("split"):
        part.drop(columns="split").to_parquet(place(f"data/data/{split}-00000-of-00001.parquet"))
    assert read("data") == EXPECTED and check("data", clusters=4)["stats"]["splits"] == dict(train=3, val=1, test=2)


def one_recording():
    """The clips in a row, on the second channel."""
    wave = np.concatenate([tone(n) for n in CLIPS.n])
    soundfile.write(place("data/audio/talk.flac"), np.stack([np.tile(tone(9), 6), wave], axis=1), 8000)
    soundfile.write("data/audio/mono.wav", wave, 8000)


def test_nemo_segments():
    one_recording()
    for split, frame in CLIPS.groupby("split"):
        segments = dict(audio_filepath="audio/mono.wav", offset=frame.n / 2, duration=0.5)
        SAVE["jsonl"](frame[["text", "speaker"]].assign(**segments), f"data/{split}_manifest.json")
    assert read("data") == EXPECTED
    write("a.json", [dict(audio_filepath="data/audio/mono.wav", **t) for t in ({"duration": 0.5}, {"offset": 7})])
    found = check("a.json", clusters=2)
    assert found["stats"]["seconds"] == 0.5 and "has no segment" in found["skipped"][0]["reason"]


def test_a_duration_alone_cuts_nothing_in_a_table():
    clips()
    CLIPS.assign(duration=0.2).to_csv("data/list.csv")
    assert read("data") == EXPECTED


def test_lhotse():
    one_recording()
    recording = dict(id="talk", sources=[dict(type="file", channels=[0, 1], source="data/audio/talk.flac")])

    def supervision(row, start):
        said = dict(text=row.text, speaker=row.speaker)
        return dict(id=str(row.n), recording_id="talk", start=start, duration=0.5, channel=1, **said)

    for split, frame in CLIPS.groupby("split"):
        write(f"data/manifests/recordings_{split}.jsonl.gz", [recording])
        write(f"data/manifests/supervisions_{split}.jsonl.gz", [supervision(r, r.n / 2) for r in frame.itertuples()])
    assert read("data/manifests") == read("data") == EXPECTED
    for kind in ("recordings", "supervisions"):
        assert read(f"data/manifests/{kind}_test.jsonl.gz") == without("split")[4:]

    for split, frame in CLIPS.groupby("split"):
        first = int(frame.n.min())
        inside = [supervision(row, (row.n - first) / 2) for row in frame.itertuples()]
        cut = dict(id=split, start=first / 2, duration=len(frame) / 2, channel=1, supervisions=inside, type="MonoCut")
        write(f"data/manifests/cuts_{split}.jsonl.gz", [cut | {"recording": recording}])
    assert read("data/manifests") == EXPECTED and open_source("data/manifests").layout.startswith("Lhotse cuts")

    write("recordings.jsonl", [dict(id="a", sources=[dict(type="command", channels=[0], source="touch ran")])])
    with pytest.raises(ValueError, match="never run"):
        check("recordings.jsonl")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("lines", "columns"),
    [
        (["clip,who,words", "wavs/0.wav,ann,zero"], "audio=clip,speaker=who,text=words"),
        (["wav,file,speaker,text", "wavs/1.wav,wavs/0.wav,ann,zero"], "audio=file"),
        (["wavs/0.wav|zero|ann"], "audio,text,speaker"),
        (["wavs/0.wav|ann|EN|zero"], "audio,speaker,-,text"),
        ([dict(clip="wavs/0.wav", speaker="ann", text="zero")], "audio=clip"),
    ],
)
def test_ambiguous_columns_are_refused_until_they_are_named(lines, columns):
    clips()
    write("data/list.txt", lines)
    for given in ("data", "data/list.txt"):
        with pytest.raises(ValueError, match="list.txt .*--columns"):
            open_source(given)
        assert read(given, columns) == [(0, "ann", "zero", None)]


@pytest.mark.parametrize(
    "lines",
    [
        ["file,audio,speaker,text", "0.wav,wavs/0.wav,ann,zero"],
        ["audio,file,speaker,text", "wavs/0.wav,chapter one,ann,zero"],
        ["path,client_id,speaker_name,sentence,transcript", "wavs/0.wav,3fa9,ann,zero,zero"],
    ],
)
def test_columns_that_agree_are_not_ambiguous(lines):
    clips()
    write("data/list.csv", lines)
    assert read("data/list.csv") == [(0, "ann", "zero", None)]


def test_notes_among_speakers_folders_are_named_and_stop_nothing():
    clips("data/{speaker}/{n}.wav")
    write("data/about.txt", ["Files such as 0/0.wav, all mono, were cut by hand."])
    write("data/ages.csv", ["speaker,age", "0,31"])
    write("data/config.json", [dict(format="*.wav")])
    write("data/files.txt", rows("{speaker}/{n}.wav"))
    write("data/index.xml", ['<clip file="0/0.wav"/>'])
    write("data/0/takes.csv", ["file,remark", "notes.pdf,lost"])
    assert read("data") == without("text", "split")
    assert " ".join(open_source("data").not_read) == "about.txt ages.csv config.json files.txt 0/takes.csv index.xml"
    write("data/wav.scp", rows("utterance{n} {speaker}/{n}.wav"))
    with pytest.raises(ValueError, match="wav.scp names clips"):
        open_source("data")


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_a_quoted_line_break(delimiter):
    clips()
    CLIPS.assign(text=CLIPS.text + "\nAnd | more").to_csv("data/list.csv.bz2", sep=delimiter, index=False)
    assert read("data") == [(n, speaker, text + "\nAnd | more", split) for n, speaker, text, split in EXPECTED]


@pytest.mark.parametrize("header", ["path\ttext\n", ""])
def test_a_long_line_with_an_open_quote_takes_little_memory(header):
    place("list.tsv").write_text(header + 'a.wav\t"' + "word " * 1_000_000 + "\nb.wav\tIt ends.\n")
    tracemalloc.start()
    lengths = [len(entry.text) for entry in open_source("list.tsv").entries()]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert lengths == [5_000_000, 8] and peak < 30e6


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_a_compressed_manifest_keeps_its_copy_in_the_cache(suffix, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINLAB_CACHE", str(tmp_path / "cache"))
    module = dict(gz=gzip, bz2=bz2, xz=lzma).get(suffix) or pytest.importorskip("backports.zstd")
    (file := tmp_path / f"list.txt.{suffix}").write_bytes(module.compress(b"en|a.wav|one|1 2|ann\n"))
    manifest = pickle.loads(pickle.dumps(Manifest(file)))
    (entry,) = cache_entries()
    assert not remove_unless_in_use(entry) and manifest[0].speaker == "ann"
    del manifest
    assert remove_unless_in_use(entry)


def test_what_was_read_is_printed_and_columns_serve_later_commands(capfd):
    clips()
    CLIPS.rename(columns=dict(path="clip")).to_csv("data/list.csv", index=False)
    write("data/ages.csv", ["speaker,age"])
    run = experiment("data", **TINY, columns="audio=5").fit(out="run", steps=1, batch_size=2)
    said = capfd.readouterr().out
    for fact in ("audio=clip,text=text", "3 speaker(s)", "3 train, 1 val, 2 test", "'Good morning, all.'", "ages.csv"):
        assert fact in said
    assert evaluate(run, samples=1)["examples"] == evaluate(run, "data", samples=1)["examples"] == 2

    write("plain.txt", ["data/wavs/0.wav|Hello there."])
    write("odd.txt", ["zero|ann|data/wavs/0.wav"])
    assert sample(run, "out", data="plain.txt")["examples"] == 1
    assert sample(run, "out", data="odd.txt", columns="text,speaker,audio")["examples"] == 1
