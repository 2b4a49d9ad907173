"""The speech recipe as research material: its replaceable parts, and the import of the authors' checkpoints."""

import re
import warnings

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import save_file
from torch import nn

import trainlab as tl
from trainlab.blocks.layers import scrambled
from trainlab.recipes.speech.commands import evaluate, experiment, prepare, sample
from trainlab.recipes.speech.config import AUTHORS, Config
from trainlab.recipes.speech.importing import convert, import_checkpoint, layer_names
from trainlab.recipes.speech.layers import Conv3
from trainlab.recipes.speech.mels import tokens_in
from trainlab.recipes.speech.recipe import Speech
from trainlab.recipes.speech.synthetic import say

TINY = dict(bins=13, width=16, heads=2, depths=(0, 1, 0, 1, 0), sample_steps=2, clusters=4)
BRIEF = dict(steps=1, batch_size=2)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A folder whose plain.tsv lists clips, and whose tokens.tsv lists them with tokens."""
    root, rows = tmp_path_factory.mktemp("clips"), []
    for n, split in enumerate(["train"] * 4 + ["val", "test"]):
        wave, rate = say("ai", voice := ("high", "low")[n % 2], n)
        soundfile.write(root / f"{n}.wav", wave, rate)
        rows.append([f"{n}.wav", voice, split, " ".join(str(k % 9) for k in range(tokens_in(len(wave), rate)))])
    for name, columns in (("plain.tsv", 3), ("tokens.tsv", 4)):
        (root / name).write_text(
            "\n".join("\t".join(row[:columns]) for row in [["path", "speaker", "split", "tokens"], *rows])
        )
    return root


def setup_of(data, recipe=None):
    return experiment(data / "plain.tsv", recipe=recipe, **TINY)


def batch_of(setup):
    np.random.seed(0)
    return setup.recipe.collate([setup.train[0], setup.train[1]])


def with_seed(function, *arguments):
    torch.manual_seed(0)
    return function(*arguments)


def sound_in(folder):
    return soundfile.read(next(folder.glob("*.wav")))[0]


@pytest.fixture(scope="module")
def stock(data, tmp_path_factory):
    run = setup_of(data).fit(out=tmp_path_factory.mktemp("run"), **BRIEF)
    sample(run, folder := tmp_path_factory.mktemp("said"))
    return run, evaluate(run, samples=1), sound_in(folder)


class Small(nn.Module):
    def __init__(self, vocabulary, bins):
        super().__init__()
        self.words, self.voice, self.out = nn.Embedding(vocabulary, 8), nn.Linear(bins, 8), nn.Linear(bins + 9, bins)

    def forward(self, x, t, condition, mask, null):
        told = self.words(condition.tokens).mean(dim=1) + self.voice(condition.references).mean(dim=(1, 2))
        told = torch.cat([told * ~null[:, None], t[:, None]], dim=1)
        return self.out(torch.cat([x, told[:, None].expand(-1, x.shape[1], -1)], dim=2))


class OwnNetwork(Speech):
    def build_network(self):
        return Small(self.vocabulary, self.config.bins)


def test_a_network_with_only_a_forward_trains_and_opens_in_every_way(data, tmp_path):
    setup = setup_of(data, OwnNetwork)
    assert setup.recipe.networks() == [setup.recipe.net]
    assert torch.equal(setup.recipe.mean, setup_of(data).recipe.mean) and setup.recipe.mean.any()
    run = setup.fit(out=tmp_path / "run", **BRIEF)
    scores = evaluate(run, samples=1, guidance=2)
    mine = OwnNetwork(setup.recipe.config)  # without the centres, so it expects 10,000 tokens
    assert all(evaluate(run.path, samples=1, guidance=2, into=into) == scores for into in (OwnNetwork, mine))
    assert run.previews() and sample(run.path, tmp_path / "said", into=OwnNetwork)["examples"] == 1
    assert run.load(into=mine).codebook.digest == setup.recipe.codebook.digest and mine.net.words.num_embeddings == 4
    (made,) = run.predict(lambda model, batch: model.generate(batch), setup.valid)
    assert [mel.shape for mel in made] == [setup.valid[0]["mel"].shape]


def test_a_network_may_wrap_the_stock_one(data):
    class Doubled(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, *arguments):
            return 2 * self.inner(*arguments)

    class Mine(Speech):
        def build_network(self):
            return Doubled(super().build_network())

    plain, batch = setup_of(data), batch_of(setup_of(data))
    arguments, never = (batch["mel"], torch.rand(2)), torch.tensor([False, False])
    expected = 2 * plain.recipe.velocities(batch, never)[0](*arguments)
    torch.testing.assert_close(setup_of(data, Mine).recipe.velocities(batch, never)[0](*arguments), expected)


class Curved(Speech):
    def path(self, start, data, t):
        angle = t[:, None, None] * torch.pi / 2
        return angle.cos() * start + angle.sin() * data, torch.pi / 2 * (angle.cos() * data - angle.sin() * start)


class Late(Speech):
    def draw_times(self, count):
        return torch.rand(count).sqrt()


@pytest.mark.parametrize("recipe", [Curved, Late])
def test_the_path_and_the_times_reach_training_and_scoring(data, stock, recipe):
    run, scores, _ = stock
    batch = batch_of(setup_of(data))
    assert with_seed(run.load(into=recipe).loss, batch).value != with_seed(run.load().loss, batch).value
    changed = evaluate(run, samples=1, into=recipe)
    assert changed["flow_loss"] != scores["flow_loss"] and changed["mel_l1"] == scores["mel_l1"]
    if recipe is Curved:  # that baseline knows only the straight path
        assert "flow_gaussian" not in changed["baseline"]
        assert changed["baseline"]["flow_zero"] != scores["baseline"]["flow_zero"]
    else:
        assert changed["baseline"]["flow_gaussian"] != scores["baseline"]["flow_gaussian"]


def test_a_part_that_only_calls_the_stock_one_changes_nothing(data):
    class Same(Speech):
        def draw_times(self, count):
            return super().draw_times(count)

    batch = batch_of(setup_of(data))
    ours, theirs = (with_seed(setup_of(data, recipe).recipe.loss, batch).value for recipe in (Same, None))
    assert ours == theirs


def test_further_terms_are_weighted_logged_and_scored(data, tmp_path):
    class Mine(Speech):
        def loss_terms(self, batch, prediction):
            error = (prediction.velocity - prediction.target).abs()
            more = {"frames": error, "rows": error[:, 0].mean(dim=1), "whole": error.mean()}
            return super().loss_terms(batch, prediction) | more

        def term_weights(self):
            return {"frames": 0.5, "whole": 0}

    run = (setup := setup_of(data, Mine)).fit(out=tmp_path, **BRIEF)
    logged = {name: run.latest[f"train/{name}"] for name in ("loss", "flow", "frames", "rows", "whole")}
    assert logged["loss"] == pytest.approx(logged["flow"] + 0.5 * logged["frames"] + logged["rows"])
    metrics = evaluate(run, samples=1)["metrics"]
    assert metrics["term_flow"] == metrics["flow_loss"] and metrics["term_frames"] > 0
    setup.recipe.term_weights = lambda: {"frame": 1}
    with pytest.raises(ValueError, match="Did you mean frames"):
        setup.recipe.loss(batch_of(setup))


class OwnSampler(Speech):
    def sampler(self, velocity, noise, steps):
        return torch.zeros_like(noise)


class OwnGenerate(Speech):
    def generate(self, batch):
        return [self.mean.expand(frames, -1) for frames in batch["frames"]]


class OwnVelocities(Speech):
    """Written for release 0.1. Euler's last step along this field lands on zero."""

    def velocities(self, batch, *nulls):
        return [lambda x, t: -x / (1 - t[:, None, None]) for _ in nulls]


@pytest.mark.parametrize("recipe", [OwnSampler, OwnGenerate, OwnVelocities])
def test_a_way_of_generating_shows_in_previews_samples_and_scores(data, stock, recipe, tmp_path):
    """Each of them gives the mean frame throughout."""
    run, _, sound = stock
    scores = evaluate(run, samples=1, into=recipe)
    assert scores["metrics"]["mel_l1"] == pytest.approx(scores["baselines"]["global_mean"]["mel_l1"])
    sample(run, tmp_path, into=recipe)
    assert not np.allclose(sound_in(tmp_path), sound, atol=1e-3)
    model = run.load(into=recipe)
    shown = model.previews(batch_of(setup_of(data)))["generated 1"].data
    assert torch.allclose(shown.T, model.mean)


def test_the_result_groups_the_released_scores(stock):
    scores = stock[1]
    assert scores["metrics"] == {name: scores[name] for name in scores["metrics"]}
    assert all(metrics.keys() <= scores["metrics"].keys() for metrics in scores["baselines"].values())
    grouped = [value for metrics in scores["baselines"].values() for value in metrics.values()]
    assert sorted(grouped) == sorted(scores["baseline"].values())


def in_the_authors_layout(net, depths, heads):
    tensors = {"unconditioned_embedding": net.null.view(1, -1, 1)}
    for ours, theirs in layer_names(depths):
        for kind, value in (layer := net.get_submodule(ours)).named_parameters():
            if ours.endswith("qkv"):
                value = torch.cat([part.chunk(heads)[head] for head in range(heads) for part in value.chunk(3)])
            if kind == "weight" and isinstance(layer, nn.Linear) and "time" not in ours:
                value = torch.stack(value.chunk(3 if isinstance(layer, Conv3) else 1, dim=1), dim=2)
            tensors[f"{theirs}.{kind}"] = value
    return {name: value.detach().clone() for name, value in tensors.items()}


@pytest.fixture(scope="module")
def original():
    """At this width the two rules for a norm's groups differ, and the network is narrower than its mels."""
    torch.manual_seed(0)
    config = Config(bins=28, vocabulary=9, width=24, heads=4, depths=(1, 1, 1, 1, 1), null_rate=0, **AUTHORS)
    recipe = scrambled(Speech(config))
    recipe.mean.uniform_(-8, -4), recipe.deviation.uniform_(1, 3)
    return recipe


@pytest.fixture(scope="module")
def checkpoint(original):
    norms = {"mean_val": original.mean[None], "std": original.deviation[None], "max_val": torch.zeros(1, 28)}
    tensors = in_the_authors_layout(original.net, original.config.depths, original.config.heads)
    return {"model": tensors, "norms": norms, "optimizer": {"state": {}}, "epoch": 3, "step": 7}


@pytest.fixture(scope="module")
def file(checkpoint, tmp_path_factory):
    torch.save(checkpoint, file := tmp_path_factory.mktemp("authors") / "m2.pt")
    return file


@pytest.fixture(scope="module")
def imported(file):
    return import_checkpoint(file, file.parent / "imported")


def assert_same_function(model, original):
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    batch = original.collate([{"tokens": torch.arange(9).repeat(7), "references": [torch.randn(30, 28) - 5]}])
    torch.testing.assert_close(with_seed(model.generate, batch), with_seed(original.generate, batch), rtol=0, atol=0)


def test_an_import_holds_the_checkpoints_function_and_refuses_guidance(imported, original, data, tmp_path):
    assert_same_function(model := tl.load(imported), original)
    with pytest.raises(ValueError, match="null embedding.*never trained"):
        sample(imported, tmp_path, data=data / "tokens.tsv", guidance=2)
    model.config.guidance = 2
    with pytest.raises(ValueError, match="never trained"):
        model.generate({})


def test_weights_alone_need_their_norms(call, checkpoint, original, tmp_path):
    save_file(checkpoint["model"], weights := tmp_path / "weights.safetensors")
    assert "--norms" in call("import", "speech", weights, "--out", tmp_path / "out", status=2)
    save_file({"mean": original.mean, "deviation": original.deviation}, norms := tmp_path / "norms.safetensors")
    assert "--rate 24000" in call("import", "speech", weights, "--norms", norms, "--out", tmp_path / "out")
    torch.testing.assert_close(tl.load(tmp_path / "out").state_dict(), original.state_dict())


@pytest.mark.parametrize(
    "changes, named",
    [
        ({"layers.attn.0.qkv.weight": None}, "lacks layers.attn.0.qkv.weight"),
        ({"layers.attn.0.qkv.bias": torch.zeros(72)}, "no place for its layers.attn.0.qkv.bias"),
        ({"code_norm.weight": torch.zeros(5)}, "code_norm.weight (5,)"),
        ({"code_emb.weight": None}, "lacks code_emb.weight"),
        ({"code_emb.weight": torch.zeros(24, 13, 3)}, "ar_active"),
        ({"input_block.weight": torch.zeros(24)}, "input_block.weight"),
    ],
)
def test_a_checkpoint_with_other_tensors_is_refused_by_name(checkpoint, changes, named):
    tensors = {name: value for name, value in (checkpoint["model"] | changes).items() if value is not None}
    with pytest.raises(ValueError, match=f"(?s)other.pt.*{re.escape(named)}"):
        convert(tensors, "other.pt")


def test_an_import_samples_and_scores_on_data_with_tokens(imported, data, tmp_path):
    sample(imported, tmp_path / "said", data=data / "tokens.tsv", split="test", voice=data / "0.wav")
    tokens = tokens_in(soundfile.info(data / "5.wav").frames, 8000)
    assert len(sound_in(tmp_path / "said")) == 256 * int(1 + 93 * (tokens + 1) / 50)
    assert evaluate(imported, data / "tokens.tsv", samples=1, sample_steps=1)["metrics"]["mel_l1"] > 0
    with pytest.raises(ValueError, match="cannot make any.*--centres"):
        evaluate(imported, data / "plain.tsv")

    (data / "beyond.tsv").write_text((data / "tokens.tsv").read_text().replace(" 8 ", " 9 "))
    prepare(tmp_path / "beyond", data / "beyond.tsv", "paper", bins=28, min_seconds=0)
    with pytest.raises(ValueError, match="has the token 9"):
        evaluate(imported, tmp_path / "beyond")


def test_fine_tuning_starts_from_the_imported_function(imported, original, data, tmp_path):
    with warnings.catch_warnings(action="error", category=UserWarning):
        setup = experiment(data / "tokens.tsv", init_from=imported)
        run = setup.fit(out=tmp_path / "run", **BRIEF, lr=1e-30)
    assert_same_function(run.load(), original)
    again = experiment(data / "tokens.tsv", "paper", init_from=run.path, min_seconds=0)
    assert again.recipe.config.fill_references and (again.recipe.config.width, again.recipe.config.null_rate) == (24, 0)
    assert experiment(data / "tokens.tsv", init_from=run.path, null_rate=0.1, guidance=2).recipe.config.guidance == 2
    with pytest.raises(ValueError, match="has no token centres"):
        experiment(data / "plain.tsv", init_from=run.path)


def test_fine_tuning_never_meets_other_tokens_or_mels_in_silence(imported, data, tmp_path):
    with pytest.raises(ValueError, match="--centres.*--clusters"):
        experiment(data / "plain.tsv", init_from=imported)
    with pytest.warns(UserWarning, match="has to be relearnt"):
        experiment(data / "plain.tsv", init_from=imported, clusters=4)
    prepare(tmp_path / "narrow", data / "tokens.tsv")
    with pytest.raises(ValueError, match="prepare them again with --rate 24000"):
        experiment(tmp_path / "narrow", init_from=imported)


def test_an_import_with_centres_makes_its_own_tokens(file, data, tmp_path):
    np.save(centres := tmp_path / "centres.npy", values := np.random.randn(9, 26).astype(np.float32))
    with pytest.raises(ValueError, match="--features"):
        import_checkpoint(file, tmp_path / "out", centres=centres)
    folder = import_checkpoint(file, tmp_path / "out", centres=centres, features="mfcc")
    assert sample(folder, tmp_path / "said", data=data / "5.wav", sample_steps=1)["examples"] == 1
    assert np.array_equal(experiment(data / "plain.tsv", init_from=folder).recipe.codebook.centres, values)
    np.save(centres, np.zeros((10, 26)))
    with pytest.raises(ValueError, match="10 centres.*9 tokens"):
        import_checkpoint(file, tmp_path / "other", centres=centres, features="mfcc")
