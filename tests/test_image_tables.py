"""The image recipe on tables of pairs, laid out as public data sets are."""

import gc
import pickle
import shutil
import tracemalloc
from pathlib import Path

import datasets
import matplotlib
import numpy as np
import pandas
import PIL.Image
import pytest
from test_image import TINY, picture, write_pairs

from trainlab.blocks.cache import cache_entries, remove_unless_in_use
from trainlab.blocks.pictures import as_bytes
from trainlab.recipes.image.commands import check, evaluate, experiment, prepare, sample
from trainlab.recipes.image.config import Reading
from trainlab.recipes.image.drawing import draw_prompt
from trainlab.recipes.image.frozen import framed
from trainlab.recipes.image.pairs import list_pairs, read_pair

pytestmark = pytest.mark.filterwarnings("ignore:At embedder_size")

INPUTS, TARGETS, OTHERS = ([picture(n + shift) for n in range(4)] for shift in (0, 100, 200))
PROMPTS = ["Add a hat", 'Say "no", twice', "007", "Färbe es rot"]
WORDS = ["a photo of a cat"] * 4


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRAINLAB_CACHE", str(tmp_path / ".cache"))


def publish(path, **columns):
    """As Hugging Face's `datasets` writes a split."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    datasets.Dataset.from_dict(columns).to_parquet(path)
    return path


def pairs_in(data, **options):
    listing = list_pairs(data, reading=Reading(**options))
    (splits,) = listing.sources.values()
    assert not listing.problems
    return [read_pair(splits[name].samples[n]) for name in ("train", "val", "test") for n in splits[name].numbers]


def assert_pairs(data, inputs=INPUTS, prompts=PROMPTS, **options):
    for pair, source, prompt, target in zip(pairs_in(data, **options), inputs, prompts, TARGETS, strict=True):
        assert pair.input.tobytes() == (draw_prompt(source, prompt)[0] if prompt else source).tobytes()
        assert pair.target.tobytes() == target.tobytes() and pair.uses_source == (source is not None)


LAYOUTS = {
    "InstructPix2Pix": dict(
        original_prompt=WORDS, original_image=INPUTS, edit_prompt=PROMPTS, edited_prompt=WORDS, edited_image=TARGETS
    ),
    "MagicBrush": dict(
        img_id=list("abcd"), source_img=INPUTS, mask_img=OTHERS, instruction=PROMPTS, target_img=TARGETS
    ),
    "OmniEdit": dict(src_img=INPUTS, edited_img=TARGETS, edited_prompt_list=[[p, "at length"] for p in PROMPTS]),
    "HQ-Edit": dict(
        input=WORDS, input_image=INPUTS, edit=PROMPTS, inverse_edit=WORDS, output=WORDS, output_image=TARGETS
    ),
    "UltraEdit": dict(
        source_caption=WORDS, source_image=INPUTS, edited_image=TARGETS, edit_prompt=PROMPTS, mask_image=[None] * 4
    ),
    "ControlNet": dict(image=TARGETS, conditioning_image=INPUTS, text=PROMPTS),
    "plain input": dict(image=INPUTS, edited_image=TARGETS, instruction=PROMPTS, source=["coco"] * 4),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_usual_column_names(name):
    assert_pairs(publish("a.parquet", **LAYOUTS[name]))


def test_captions_alone_and_pairs_alone():
    assert_pairs(publish("a.parquet", image=TARGETS, caption=PROMPTS, file_name=["a.png"] * 4), inputs=[None] * 4)
    assert_pairs(publish("b.parquet", before=INPUTS, after=TARGETS), prompts=[""] * 4)


def listed(folder="data"):
    """A table of paths, with its pictures."""
    Path(folder, "pictures").mkdir(parents=True)
    paths = {side: [f"pictures/{side}{n}.png" for n in range(4)] for side in ("input", "target")}
    for path, content in zip(paths["input"] + paths["target"], INPUTS + TARGETS, strict=True):
        content.save(Path(folder, path))
    return pandas.DataFrame(paths | {"prompt": PROMPTS})


def test_pictures_as_bytes_and_as_paths():
    table = listed()
    table.assign(input=[*map(as_bytes, INPUTS)], target=[*map(as_bytes, TARGETS)]).to_parquet("bytes.pq")
    table.assign(input=[{"bytes": None, "path": path} for path in table["input"]]).to_parquet("data/a.parquet")
    table.to_json("data/b.jsonl.gz", orient="records", lines=True)
    table.assign(input=table["input"].str.replace("/", "\\")).to_csv("data/c.csv", sep=";", encoding="cp1252")
    Path("data/lists").mkdir()
    table.to_csv("data/lists/d.csv", index=False)
    for data in ("bytes.pq", "data/a.parquet", "data/b.jsonl.gz", "data/lists"):
        assert_pairs(data)
    assert_pairs("data/c.csv", encoding="cp1252")


def test_a_hub_folder_and_a_pattern_keep_their_splits():
    for name in ("train-00000-of-00002-9fd9", "train-00001-of-00002-e2b1", "dev-00000-of-00001", "test-00000-of-00001"):
        publish(f"hub/data/{name}.parquet", **LAYOUTS["MagicBrush"])
    Path("hub/dataset_infos.json").write_text('{\n "default": {}\n}')
    stats = check("hub")["stats"]
    assert (
        stats["splits"] == dict(train=8, val=4, test=4) and "row 1: kind 'edit', prompt 'Add a hat'" in stats["first"]
    )
    assert "input=source_img, target=target_img, prompt=instruction" in stats["layout"]
    assert "not read: dataset_infos.json" in stats["layout"]
    assert check("hub/data/{dev,test}-00000-of-00001.parquet")["stats"]["splits"] == dict(val=4, test=4)

    listed().assign(split=["test", "train", "Validation", "test"]).to_csv("data/all.csv")
    assert check("data")["stats"]["splits"] == dict(train=1, val=1, test=2)
    shutil.copy("data/all.csv", "data/train.csv")
    with pytest.raises(ValueError, match="may list the same pairs"):
        check("data")


@pytest.mark.parametrize(
    "columns, remedy",
    [
        (dict(a=INPUTS, b=TARGETS, prompt=PROMPTS), "input=a,target=b"),
        (dict(sketch=INPUTS, image=TARGETS, caption=PROMPTS), "input=sketch"),
        (dict(input_image=INPUTS, source_image=OTHERS, edited_image=TARGETS, edit=PROMPTS), "input=input_image"),
        (dict(input_image=INPUTS, edited_image=TARGETS, request=PROMPTS), "prompt=request"),
        (dict(input_image=INPUTS, edited_image=TARGETS, prompt=PROMPTS, caption=WORDS), "prompt=prompt"),
    ],
)
def test_doubtful_columns_are_refused_until_they_are_named(columns, remedy):
    with pytest.raises(ValueError, match="--columns"):
        check(publish("a.parquet", **columns))
    assert_pairs("a.parquet", columns=remedy)


def test_tables_that_hold_no_pairs_are_refused_for_the_true_reason():
    publish("inputs.parquet", image=INPUTS, instruction=PROMPTS)
    Path("cut.parquet").write_bytes(Path("inputs.parquet").read_bytes()[:-20])
    listed().to_csv("data/bare.csv", header=False, index=False)
    reasons = {"inputs.parquet": "be the target", "cut.parquet": "cannot be read as Parquet", "data": "has no header"}
    Path("empty.csv").touch(), Path("list.jsonl").write_text("[1, 2]")
    reasons |= {"empty.csv": "is empty", "list.jsonl": "line 1: this is not a JSON object"}
    for data, reason in (reasons | {"inputs.parquet,s3://host.invalid/{0..1}.tar": "Streams"}).items():
        with pytest.raises(ValueError, match=reason):
            check(data)


def test_unusable_rows_are_named_and_changed_pictures_are_noticed():
    table = listed()
    rows = [{"prompt": "把它变红"}, {"prompt": ""}, {"prompt": "long " * 500}, {"input": "https://host.invalid/a.png"}]
    pandas.concat([table, *(table[:1].assign(**row) for row in rows)]).to_csv("data/a.csv", index=False)
    Path("data/pictures/input1.png").rename("aside.png")
    report = check("data")
    reasons = {int(item["place"][-1]): item["reason"] for item in report["skipped"]}
    expected = {3: "input1.png does not exist", 6: "--font", 7: "not hold a prompt", 8: "too many", 9: "URL"}
    assert report["examples"] == 3 and all(words in reasons[line] for line, words in expected.items())

    def fingerprint(data):
        return list_pairs(data).sources["pairs"]["train"].samples.fingerprint

    Path("aside.png").rename("data/pictures/input1.png")
    assert check("data")["examples"] == 4 and fingerprint(shutil.copytree("data", "moved")) == fingerprint("data")
    OTHERS[0].save("moved/pictures/target0.png")
    assert fingerprint("moved") != fingerprint("data")


def test_a_table_beside_other_pairs_is_named_and_left_alone():
    write_pairs(Path("data"), 4)
    paths = {side: [f"{side}/pair.1.png"] for side in ("input", "output")}
    pandas.DataFrame(paths | {"prompt": "Add a hat"}).to_csv("data/notes.csv")
    report = check("data")
    assert report["examples"] == 4 and report["stats"]["layout"] == "input and output folders (not read: notes.csv)"
    assert check("data/notes.csv")["examples"] == 1


@pytest.mark.parametrize("size", [(640, 360), (24, 40)])
@pytest.mark.parametrize("start", ["Add a hat ", "сделай красным " * 100, "x" * 400], ids=["short", "long", "one word"])
def test_the_end_of_a_prompt_is_drawn_and_survives_cropping(size, start):
    ground = PIL.Image.new("RGB", size, "blue")
    one, other = (framed(draw_prompt(ground, start + end)[0], 384, "crop") for end in "éñ")
    assert not one.equal(other)
    assert all((edge == edge[:, :1]).all() for edge in (one[:, 0], one[:, -1], one[:, :, 0], one[:, :, -1]))


def test_a_font_for_other_scripts():
    publish("a.parquet", image=TARGETS, caption=["⌚ a watch"] * 4)
    font = f"{matplotlib.get_data_path()}/fonts/ttf/STIXGeneral.ttf"
    assert check("a.parquet")["examples"] == 0 and check("a.parquet", font=font)["examples"] == 4


def test_every_command_takes_a_table(call, capfd):
    publish("a.parquet", a=INPUTS * 2, b=TARGETS * 2, edit=PROMPTS * 2)
    with pytest.warns(UserWarning, match="too small to read"):
        setup = experiment("a.parquet", **TINY, columns="input=a,target=b")
    printed = capfd.readouterr().out
    assert "Parquet (input=a, target=b, prompt=edit)" in printed and "6 train, 1 val, 1 test" in printed
    assert "First example" in printed
    run = setup.fit(out="run", steps=1, batch_size=2)
    assert evaluate(run)["examples"] == 1
    assert evaluate(run, publish("test.parquet", **LAYOUTS["HQ-Edit"]))["examples"] == 4
    publish("other.parquet", x=INPUTS, y=TARGETS)
    assert call("eval", "run", "--data", "other.parquet", "--columns", "input=x,target=y", "--json")["examples"] == 1

    assert sample(run, "few", data="a.parquet", limit=3)["examples"] == 3
    publish("new.parquet", image=INPUTS[:1], instruction=PROMPTS[:1])
    draw_prompt(INPUTS[0], PROMPTS[0])[0].save("drawn.png")
    Path("words.csv").write_text("prompt\na red barn\na grey cat\n")
    assert [sample(run, "out", data=data)["examples"] for data in ("new.parquet", "drawn.png", "words.csv")] == [
        1,
        1,
        2,
    ]
    assert Path("out/new-row-1.generated.png").read_bytes() == Path("out/drawn.generated.png").read_bytes()

    listed().rename(columns={"target": "file_name"})[["file_name", "prompt"]].to_csv("data/metadata.csv")
    assert [sample(run, "more", data=data)["examples"] for data in ("data", "data/metadata.csv")] == [8, 4]

    prepare("shards", "test.parquet", cache=False)
    assert [pair.input for pair in pairs_in_test("shards")] == [pair.input for pair in pairs_in_test("test.parquet")]


def pairs_in_test(data):
    (splits,) = list_pairs(data).sources.values()
    return [read_pair(sample) for sample in splits["test"].samples]


@pytest.mark.parametrize("synthetic", [True, False])
def test_the_cache_keeps_what_is_being_read(synthetic):
    data = "synthetic" if synthetic else str(Path(publish("a.parquet", **LAYOUTS["OmniEdit"])).absolute())
    copy = pickle.loads(pickle.dumps(list_pairs(data, 4)))
    gc.collect()
    (entry,) = cache_entries()
    assert entry.source == data and not remove_unless_in_use(entry)
    del copy
    assert remove_unless_in_use(entry)


def test_memory_does_not_grow_with_the_file():
    def peak(rows):
        column = [np.random.default_rng(n).bytes(20_000) for n in range(rows)]
        pandas.DataFrame({"input_image": column, "edited_image": column}).to_parquet(f"{rows}.parquet")
        tracemalloc.start()
        assert len(list_pairs(f"{rows}.parquet").files) == 1
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(800) < 1.2 * peak(200)
