"""The text recipe as research material: replacing its parts, and importing its authors' checkpoints."""

import json
import math
import re

import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file
from torch import nn

import trainlab as tl
from trainlab.blocks.layers import scrambled
from trainlab.recipes.text import importing
from trainlab.recipes.text.commands import evaluate, experiment, prepare, sample
from trainlab.recipes.text.config import AUTHORS, Config, preset_for
from trainlab.recipes.text.importing import import_checkpoint
from trainlab.recipes.text.modes import MDM
from trainlab.recipes.text.recipe import TextModel
from trainlab.recipes.text.schedules import schedule
from trainlab.recipes.text.tokenizers import Characters, Ids

TINY = dict(width=8, blocks=1, heads=2, condition=4, max_length=8, sample_steps=4)
BRIEF = dict(samples=4, draws=1, limit=8)
ROWS = [[0, 1, 2, 0, 1], [2], [1] * 8] * 4
every_mode = pytest.mark.parametrize("mode", ["flex", "mdm", "ar"])


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    (path := tmp_path_factory.mktemp("text") / "lines.txt").write_text("ab\nabc\ncabab\nb\n" * 8)
    return path


def tiny(cls=TextModel, **changes):
    torch.manual_seed(0)
    return scrambled(cls(Config(**TINY | changes), Characters("abc")), 1.0)


def outcome(model):
    """The loss, the bound and some samples, with fixed noise."""
    torch.manual_seed(1)
    loss = model.loss(model.collate(ROWS))
    return loss.value.item(), loss.logs["bits_per_token"].value.item(), model.generate(12, steps=4)


def fit(lines, out, recipe, **changes):
    return experiment(lines, recipe=recipe, **TINY | changes).fit(out=out, steps=2, batch_size=4, log_every=1)


def shown(model):
    return model.previews(None)["samples"].plain().splitlines()


@pytest.mark.parametrize("mode", ["flex", "mdm"])
def test_logits_at_the_revealed_masks_alone_give_the_samples_of_a_subclass_that_reads_all(mode):
    class Reading(TextModel):
        def read(self, tokens, lengths, t):
            passes.append(len(tokens))
            return super().read(tokens, lengths, t)

    passes = []
    assert outcome(tiny(Reading, mode=mode)) == outcome(tiny(mode=mode))
    assert len(passes) == 1 + 4  # the loss, and every step of sampling


@pytest.mark.parametrize("mode", ["flex", "mdm"])
def test_even_weighting_changes_the_training_loss_and_not_the_bound(mode):
    def losses(weighting, training):
        model = tiny(mode=mode, weighting=weighting, dropout=0).train(training)
        loss = model.loss(model.collate(ROWS))
        return loss.value.item(), loss.logs["bits_per_token"].value.item()

    assert losses("even", training=False) == losses("bound", training=False)
    (trained, its_bound), (scored, the_bound) = losses("even", training=True), losses("bound", training=False)
    assert its_bound == the_bound and trained != scored


# Replacing parts


class Recurrent(nn.Module):
    def __init__(self, vocabulary, width, causal):
        super().__init__()
        self.embedding, self.projection = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.rnn = nn.GRU(width, width if causal else width // 2, batch_first=True, bidirectional=not causal)

    def forward(self, tokens, present, time):
        x = self.embedding(tokens) * present[..., None]
        features = self.rnn(x if time is None else x + time[:, None, None])[0]
        return self.projection(features), features


class Mine(TextModel):
    def build_network(self):
        return Recurrent(self.vocabulary, self.config.width, self.mode.causal)

    def loss_terms(self, batch, prediction):
        return super().loss_terms(batch, prediction) | {"size": prediction.logits.square().sum()}

    def term_weights(self):
        return {"size": 0.5}


@every_mode
def test_one_subclass_trains_scores_and_samples_in_every_mode(lines, tmp_path, mode):
    run = fit(lines, tmp_path / "run", Mine, mode=mode)
    stock = {"flex": ["unmask", "insert"], "mdm": ["unmask"], "ar": ["next_token"]}[mode]
    last = run.history.iloc[-1]
    assert last["train/loss"] == pytest.approx(sum(last[f"train/{name}"] for name in stock) + last["train/size"] / 2)
    assert [preview.name for preview in run.previews()] == ["trace", "samples", "lengths"]

    scores = evaluate(run, **BRIEF)
    assert scores == evaluate(run.path, into=Mine, **BRIEF) and scores["metrics"]["bits_per_token"] > 0
    assert scores["baselines"]["bigram"] == {"bits_per_token": scores["baseline"]["bigram"]}
    assert scores["baselines"]["real"].keys() == {"length_w1", "entropy"} < scores["metrics"].keys()
    instance = Mine(run.load(into=Mine).config, Characters("xyz"))  # the run's own tokeniser must replace this one
    assert sample(run.export(tmp_path / "export"), into=instance, prompt="ca") == sample(run, prompt="ca")
    assert instance.networks() == [instance.net]
    texts = run.predict(lambda model, batch: model.generate(batch), ROWS[:3])
    assert [len(batch) for batch in texts] == [3] and set("".join(texts[0])) <= set("abc")


@every_mode
def test_a_network_may_wrap_the_transformer_or_give_all_its_outputs(mode):
    class Around(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, tokens, present, time):
            return self.inner(tokens, present, time)

    class Everywhere(Around):
        def forward(self, tokens, present, time):
            hidden = self.inner(tokens, present, time)
            return hidden.layout.padded(hidden.logits(present, 5))

    stock = outcome(model := tiny(mode=mode))
    for wrapper in (Around, Everywhere):
        model.net = wrapper(getattr(model.net, "inner", model.net))
        if (mode, wrapper) == ("flex", Everywhere):
            with pytest.raises(ValueError, match="Return a pair"):
                outcome(model)
        else:
            *figures, texts = outcome(model)
            assert figures == pytest.approx(stock[:2]) and texts == stock[2]


def test_a_network_that_looks_ahead_is_refused_for_autoregression():
    class Peeking(TextModel):
        def build_network(self):
            return Recurrent(self.vocabulary, self.config.width, causal=False)

    with pytest.raises(ValueError, match="Recurrent looks at later tokens"):
        tiny(Peeking, mode="ar")


@pytest.mark.parametrize(
    "mode, name, field",
    [
        ("flex", "build_schedule", "unmask_schedule"),
        ("flex", "beta", "unmask_schedule"),
        ("flex", "build_insert_schedule", "insert_schedule"),
        ("flex", "alpha", "insert_schedule"),
        ("mdm", "build_schedule", "unmask_schedule"),
        ("mdm", "beta", "unmask_schedule"),
    ],
)
def test_a_schedule_of_ones_own_acts_in_the_loss_the_bound_and_the_sampler(mode, name, field):
    def sine(self):
        return schedule("sin")

    own = tiny(type("Own", (TextModel,), {name: sine if name.startswith("build") else property(sine)}), mode=mode)
    assert outcome(own) == outcome(tiny(mode=mode, **{field: "sin"}))
    assert all(a != b for a, b in zip(outcome(own), outcome(tiny(mode=mode)), strict=True))


def test_a_mode_of_ones_own():
    class Doubled(MDM):
        def scaled(self, term, draw):
            return 2 * super().scaled(term, draw)

    class WithMode(TextModel):
        def build_mode(self):
            return Doubled(self)

    loss, *rest = outcome(tiny(mode="mdm"))
    assert outcome(tiny(WithMode)) == (2 * loss, *rest)


def test_a_weight_must_name_a_term():
    class Mistyped(TextModel):
        def term_weights(self):
            return {"insret": 2.0}

    with pytest.raises(ValueError, match="Did you mean insert"):
        outcome(tiny(Mistyped))


class OwnSampler(TextModel):
    def sampler(self, start, choices):
        return [[2, 2, 2]] * len(start)


class OwnSample(TextModel):
    def sample(self, count=1, *args, **kwargs):
        samples = super().sample(count, *args, **kwargs)
        for one in samples:
            one.tokens, one.inserted, one.revealed = [2, 2, 2], [0] * 3, [1] * 3
        return samples


class OwnGenerate(TextModel):
    def generate(self, batch):
        return ["XXX"] * len(batch["tokens"])


@pytest.fixture(scope="module")
def trained(lines):
    return fit(lines, lines.with_name("run"), None)


@pytest.mark.parametrize("cls, text", [(OwnSampler, "ccc"), (OwnSample, "ccc"), (OwnGenerate, "XXX")])
def test_ones_own_way_to_write_shows_in_previews_samples_and_scores(trained, cls, text):
    assert set(shown(trained.load(into=cls))) == {text} == set(sample(trained, into=cls)["samples"])
    scores = evaluate(trained, into=cls, **BRIEF)
    counts = trained.load().length_counts
    assert scores["entropy"] == 0
    assert scores["length_w1"] == pytest.approx(float((counts * (torch.arange(9) - 3).abs()).sum() / counts.sum()))


@pytest.mark.parametrize("mode, name", [("flex", "flex_terms"), ("mdm", "mdm_terms"), ("ar", "ar_nats")])
def test_a_subclass_written_for_the_first_release_still_acts(mode, name):
    def doubled(self, *arguments):
        found = getattr(TextModel, name)(self, *arguments)
        return 2 * found if mode == "ar" else {key: 2 * value for key, value in found.items()}

    old, stock = (outcome(tiny(cls, mode=mode)) for cls in (type("Old", (TextModel,), {name: doubled}), TextModel))
    assert old[0] == pytest.approx(2 * stock[0]) and old[1] >= 2 * stock[1] - 1e-5


def test_the_published_presets_follow_the_authors():
    config = preset_for("paper", {"mode": "mdm"})[0]
    assert [name for name, value in AUTHORS.items() if getattr(config, name) != value] == ["start_and_end"]
    assert config.time_input == "time"


# Importing


def their_tensors(mode="flex", vocabulary=6, counts=False, width=8, condition=4):
    """Random weights under the authors' names, for one block with two heads."""
    shapes = {"vocab_embed.embedding": (vocabulary, width), "blocks.0.attn_qkv.weight": (3 * width, width)}
    shapes |= {"blocks.0.attn_out.weight": (width, width)}
    norms, layers = ["blocks.0.norm1", "blocks.0.norm2"], {"blocks.0.mlp.0": (4 * width, width)}
    layers |= {"blocks.0.mlp.2": (width, 4 * width), "output_layer" + ".linear" * (mode != "ar"): (vocabulary, width)}
    if mode != "ar":
        norms.append("output_layer.norm_final")
        layers |= {"sigma_map.mlp.0": (condition, 256), "sigma_map.mlp.2": (condition, condition)}
        layers |= {"blocks.0.adaLN_modulation": (6 * width, condition)}
        layers |= {"output_layer.adaLN_modulation": (2 * width, condition)}
    if mode == "flex" and counts:
        norms.append("len_pred.norm_final")
        layers |= {"len_pred.adaLN_modulation": (2 * width, condition), "len_pred.linear": (9, width)}
    elif mode == "flex":
        norms.append("len_pred.norm")
        layers |= {"len_pred.adaLN": (2 * width, condition), "len_pred.proj1": (width, width)}
        layers |= {"len_pred.proj2": (1, width)}
    shapes |= {f"{name}.weight": shape for name, shape in (layers | dict.fromkeys(norms, (width,))).items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    generator = torch.Generator().manual_seed(0)
    tensors = {name: 0.3 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return tensors | {"rotary_emb.inv_freq": 1 / 10_000 ** (torch.arange(0, width // 2, 2) / (width // 2))}


def their_checkpoint(file, tensors, mode="flex", **interpolant):
    """As Lightning saves it. Where there is an average, it is `tensors`, and the live weights are twice as large."""
    trainer, size = {"flex": "any-order-flow", "mdm": "mdm", "ar": "autoregressive"}[mode], 6
    interpolant = dict(max_length=8, mask_token=0, pad_token=size - 1, unmask_schedule={"type": "cosine"}) | interpolant
    config = dict(trainer=trainer, model={"n_heads": 2, "dropout": 0.1}, training={"only_embed_insert": False})
    config = OmegaConf.create(config | {"interpolant": {"insert_schedule": {"type": "sin"}} | interpolant})
    named = {("model." if mode == "ar" else "model._orig_mod.") + name: value for name, value in tensors.items()}
    container = {"config": config, "hyper_parameters": {"config": config}, "state_dict": named}
    if mode != "ar":
        average = {name: value for name, value in named.items() if "rotary" not in name}
        container |= {"ema_params": average, "state_dict": named | {k: 2 * v for k, v in average.items()}}
    torch.save(container, file)
    return file


@pytest.fixture(scope="module")
def ids(lines):
    (path := lines.with_name("ids.txt")).write_text("1 2 3\n4 4\n2 1 4 3 3\n" * 10)
    return path


@pytest.mark.filterwarnings("ignore:With start_and_end")
@every_mode
def test_an_import_samples_scores_and_starts_a_run(call, ids, tmp_path, mode, capfd):
    file, out = their_checkpoint(tmp_path / "last.ckpt", tensors := their_tensors(mode), mode), tmp_path / "imported"
    import_checkpoint(file, out)
    assert "read and write token ids" in capfd.readouterr().out
    model, record = tl.load(out), json.loads((out / "config.json").read_text())["recipe"]["imported"]
    assert model.config.mode == mode and record["weights"] == ("only" if mode == "ar" else "average")
    assert torch.equal(model.net.embedding.weight, tensors["vocab_embed.embedding"][[1, 2, 3, 4, 5, 0]])

    texts = call("sample", out, "--sample-steps", 4, "--json")["samples"]
    assert len(texts) == 8 and {"1"} <= set(" ".join(texts).split()) <= set("1234")
    assert all(map(math.isfinite, evaluate(out, ids, sample_steps=4, **BRIEF)["metrics"].values()))

    setup = experiment(ids, init_from=out, sample_steps=4, spacing="even")  # the sampler is the preset's
    run = setup.fit(out=tmp_path / "run", steps=1, batch_size=4, lr=0)
    assert outcome(run.load()) == outcome(model)
    assert experiment(ids, init_from=run.path).recipe.config.max_length == 8


def test_a_fine_tuning_run_keeps_the_imports_vocabulary_and_may_add_infilling(tmp_path):
    out = import_checkpoint(their_checkpoint(tmp_path / "last.ckpt", their_tensors()), tmp_path / "imported")
    (few := tmp_path / "few.txt").write_text("4 2\n" * 9)
    for changes in ({}, {"tokenizer": "ids"}):  # a fork names every field of the config
        assert experiment(few, init_from=out, **changes).recipe.tokenizer.numbers == [1, 2, 3, 4]
    prepare(tmp_path / "prepared", few, tokenizer="ids", max_length=8)
    with pytest.raises(ValueError, match="another tokeniser"):
        experiment(tmp_path / "prepared", init_from=out)

    run = experiment(few, init_from=out, infill=0.5, sample_steps=4).fit(out=tmp_path / "run", steps=1, lr=0)
    assert not run.warnings  # the user asked for this difference from the import
    assert outcome(run.load())[:2] == pytest.approx(outcome(tl.load(out))[:2])
    assert sample(run, prompt="4 2")["samples"][0].startswith("4 2")


def test_the_config_gives_the_schedules_and_flags_override_it(call, ids, tmp_path):
    schedules = dict(insert_schedule={"type": "geometric", "min": 5, "max": 0.1})
    schedules |= dict(unmask_schedule={"type": "polynomial", "exp": 3})
    file = their_checkpoint(tmp_path / "last.ckpt", tensors := their_tensors(counts=True), **schedules)
    model, t = tl.load(import_checkpoint(file, tmp_path / "a")), torch.tensor([0.25, 1.0]).double()
    assert torch.allclose(model.alpha.cdf(t), torch.exp(-(5 ** (1 - t)) * 0.1**t))
    assert torch.allclose(model.beta.cdf(t), t**3) and model.config.time_input == "time"
    with pytest.warns(UserWarning, match="stops at 0.9048.*no upper bound"):
        evaluate(tmp_path / "a", ids, sample_steps=2, **BRIEF)

    call(
        "import", "text", file, "--out", tmp_path / "b", "--insert-ends", "4,0.5", "--time-input", "schedule", "--live"
    )
    model = tl.load(tmp_path / "b")
    assert (model.config.insert_ends, model.config.time_input) == ((4, 0.5), "schedule")
    assert torch.equal(model.gap_head.output.weight, 2 * tensors["len_pred.linear.weight"])


def test_bare_weights_need_flags_for_what_is_not_published(tmp_path, capfd):
    save_file(their_tensors(), file := tmp_path / "weights.safetensors")
    with pytest.raises(ValueError, match="Give --max-length, --pad-id, --mask-id"):
        import_checkpoint(file, tmp_path / "a")
    flags = dict(max_length=8, pad_id=4, mask_id=5)
    with pytest.raises(ValueError, match="Give --time-input"):
        import_checkpoint(file, tmp_path / "a", insert_schedule="sin", **flags)
    with pytest.raises(ValueError, match="have heads=2, not 4"):
        import_checkpoint(file, tmp_path / "a", heads=4, **flags)
    assert tl.load(import_checkpoint(file, tmp_path / "a", **flags)).config.heads == 2
    assert "assumed: insert_schedule=linear, unmask_schedule=linear" in capfd.readouterr().out


def test_each_known_vocabulary_gets_its_tokeniser(trained, tmp_path, monkeypatch, capfd):
    def imported(name, vocabulary, **flags):
        save_file(their_tensors("ar", vocabulary, width=4), file := tmp_path / f"{name}.safetensors")
        return tl.load(import_checkpoint(file, tmp_path / name, max_length=4, **flags))

    def offline(name):
        raise ValueError(f"{name} is out of reach.")

    assert set("".join(imported("brackets", 4).generate(8))) == set("()")
    own = dict(tokenizer=trained.path / "assets" / "tokenizer", pad_id=3, mask_id=4)
    assert imported("own", 5, **own).tokenizer.characters == "abc"

    monkeypatch.setattr(importing, "Pretrained", lambda name: Ids(range(7, 50_264)))
    assert imported("gpt2", 50_259).tokenizer.decode([0]) == "7"
    monkeypatch.setattr(importing, "Pretrained", offline)
    assert imported("offline", 50_259).tokenizer.decode([0]) == "0"
    assert "openai-community/gpt2 is out of reach" in capfd.readouterr().out


@pytest.mark.parametrize(
    "without, extra, named",
    [
        ("blocks.0.mlp.2.bias", {}, "It lacks blocks.0.mlp.2.bias"),
        ("len_pred", {}, "It lacks len_pred.norm.weight"),
        ("?", {"blocks.0.gate": torch.ones(2)}, "no place for its blocks.0.gate"),
        ("?", {"output_layer.linear.bias": torch.ones(7)}, "shape of output_layer.linear.bias (7,)"),
        ("?", {"rotary_emb.inv_freq": torch.tensor([1, 0.1])}, "other frequencies"),
        ("", {"time_embed.0.weight": torch.ones(2, 2)}, "It has time_embed.0.weight"),
    ],
)
def test_a_file_with_other_tensors_is_refused_by_their_names(tmp_path, without, extra, named):
    tensors = {name: value for name, value in their_tensors().items() if not name.startswith(without)} | extra
    with pytest.raises(ValueError, match=f"(?s)last.ckpt is not a whole checkpoint.*{re.escape(named)}"):
        import_checkpoint(their_checkpoint(tmp_path / "last.ckpt", tensors), tmp_path / "imported")
    assert not (tmp_path / "imported").exists()
