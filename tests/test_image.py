"""The image recipe: its data, its frozen parts and its commands."""

import json
import tarfile

import numpy as np
import PIL.Image
import pytest
import torch
from toys import assert_close_weights, assert_same_run

import trainlab as tl
from trainlab.blocks.layers import count_parameters
from trainlab.blocks.pictures import as_bytes
from trainlab.blocks.vision import vision_model
from trainlab.recipes.image.commands import check, evaluate, experiment, prepare, sample
from trainlab.recipes.image.config import Config
from trainlab.recipes.image.recipe import FlowInOne

TINY = dict(embedder="random", embedder_size=16, image_size=16, widths=(16, 8), depths=(1, 1), heads=2, sample_steps=2)
TINY |= dict(encoder_width=16, encoder_heads=2, tower_width=8)


def picture(seed, size=(32, 32)):
    small = np.random.RandomState(seed).randint(256, size=(2, 2, 3), dtype=np.uint8)
    return PIL.Image.fromarray(small).resize(size, PIL.Image.Resampling.NEAREST)


def write_pairs(root, count=12):
    for side, shift in (("input", 0), ("output", 100)):
        (root / side).mkdir(parents=True)
        for n in range(count):
            picture(n + shift).save(root / side / f"{'t2i_' * (n % 3 == 0)}pair.{n}.png")
    return root


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs"))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return experiment(**TINY, synthetic_pairs=16).fit(out=tmp_path_factory.mktemp("run"), steps=2, batch_size=4)


def items(data, **changes):
    train = experiment(data, **TINY | changes).train
    return torch.utils.data.default_collate([train[n] for n in range(len(train))])


def test_folders_shards_and_the_cache_agree(pairs, tmp_path):
    report = prepare(tmp_path / "shards", pairs, **TINY)
    assert report["stats"]["sources"] == {"pairs": {"train": 10, "val": 1, "test": 1}}
    from_folders = items(pairs)
    torch.testing.assert_close(items(tmp_path / "shards"), from_folders)

    setup = experiment(pairs, **TINY, cache=False)
    fresh = setup.recipe.encoded(items(pairs, cache=False))
    for name, cached in from_folders.items():
        torch.testing.assert_close(cached, fresh[name].float(), atol=2e-3, rtol=2e-3)
    assert fresh["uses_source"].sum() == 8 and not fresh["uses_source"].all()


def test_named_splits_changed_pictures_and_repacked_shards(pairs, tmp_path):
    train, test = (write_pairs(tmp_path / name, 4) for name in ("train", "test"))
    assert [*check(f"{train},{test}")["stats"]["sources"].values()] == [{"train": 3, "val": 1}, {"test": 4}]

    experiment(train, **TINY).fit(out=tmp_path / "run", steps=1, batch_size=2)
    picture(999).save(train / "output" / "pair.1.png")
    with pytest.raises(ValueError, match="contents of train"):
        experiment(train, **TINY).fit(out=tmp_path / "run", steps=1, batch_size=2)

    prepare(tmp_path / "shards", pairs, cache=False)
    before = sorted((tmp_path / "shards").rglob("*"))
    assert (
        prepare(tmp_path / "again", tmp_path / "shards/pairs/train/pairs-{000000..000000}.tar", cache=False)["examples"]
        == 10
    )
    assert sorted((tmp_path / "shards").rglob("*")) == before


def test_pictures_as_people_save_them_read_alike(pairs, tmp_path):
    first, second, third, fourth = sorted((write_pairs(tmp_path) / "input").iterdir())[:4]
    turned = PIL.Image.Exif()
    turned[0x0112] = 8
    first.write_bytes(as_bytes(PIL.Image.open(first).rotate(-90), "JPEG", exif=turned, quality=100, subsampling=0))
    second.write_bytes(as_bytes(PIL.Image.open(second).convert("CMYK"), "TIFF"))
    third.write_bytes(as_bytes(PIL.Image.open(third).convert("RGBA").quantize(8)))
    fourth.rename(fourth.with_suffix(".PNG"))
    (tmp_path / "input" / "._pair.1.png").write_bytes(b"\0")
    (tmp_path / "output").rename(tmp_path / "Output")
    torch.testing.assert_close(items(tmp_path)["input"], items(pairs)["input"], atol=3, rtol=0)


def test_check_names_what_is_unusable_and_training_counts_it(call, tmp_path, capfd):
    write_pairs(tmp_path / "folders")
    (tmp_path / "folders/input/pair.1.png").write_bytes(b"not a picture")
    (tmp_path / "folders/output/pair.2.png").unlink()
    report = call("check", "image", "--data", tmp_path / "folders", "--json")
    assert report["examples"] == 10 and {item["place"][-10:] for item in report["skipped"]} == {
        "pair.1.png",
        "pair.2.png",
    }
    assert len(experiment(tmp_path / "folders", **TINY).train) == 8 and "Skipping 2 unusable" in capfd.readouterr().out
    run = experiment(tmp_path / "folders", **TINY, cache=False).fit(out=tmp_path / "run", steps=1, batch_size=9)
    assert run.history.loc[1, "train/damaged_share"] == pytest.approx(1 / 9)

    with tl.ShardWriter(tmp_path, size=3) as writer:
        for n in range(6):
            writer.write("a", {"in.PNG": as_bytes(picture(n))} | ({"out.jpg": as_bytes(picture(n))} if n else {}))
    with tarfile.open(tmp_path / "shard-000001.tar") as tar:
        cut = tar.getmembers()[-1].offset
    (tmp_path / "shard-000001.tar").write_bytes((tmp_path / "shard-000001.tar").read_bytes()[:cut])
    report = check(f"{tmp_path}/shard-{{000000..000001}}.tar")
    reasons = [item["reason"] for item in report["skipped"]]
    assert report["examples"] == 4 and "no out.png" in reasons[0] and "truncated" in reasons[1]


def test_sources_are_mixed_by_weight(pairs, tmp_path):
    both = f"{pairs},{write_pairs(tmp_path, 5)}"
    for weights, expected in [((), 8), ((3, 1), 12)]:
        train = experiment(both, **TINY, weights=weights).train
        assert sum(index < 10 for index in train.step_indices(0, 1, 16)) == expected
    with pytest.raises(ValueError, match="one number to each source"):
        experiment(both, **TINY, weights=(1,))


def test_a_run_resumes_exactly_and_two_processes_give_one_processs_gradient(pairs, tmp_path):
    def fit(name, steps, **more):
        settings = dict(batch_size=7, schedule="constant", warmup=0, lr=1e-4, valid_every=2, log_every=1)
        return experiment(pairs, **TINY, null_rate=0.5).fit(out=tmp_path / name, steps=steps, **settings, **more)

    whole = fit("whole", 4)
    fit("resumed", 2)
    assert_same_run(fit("resumed", 4), whole)

    two, columns = fit("two", 4, processes=2), ["train/contrast", "train/flow", "train/grad_norm"]
    assert two.settings["micro_batch"] == 4 and np.allclose(two.history[columns], whole.history[columns], rtol=1e-4)
    assert fit("cut", 1, micro_batch=4).history.loc[1, "train/contrast"] < whole.history.loc[1, "train/contrast"]
    with pytest.raises(ValueError, match="same number of microbatches"):
        fit("uneven", 1, processes=2, micro_batch=3)


def test_the_embedded_tasks_are_scored_and_frozen_parts_are_not_saved(call, trained, tmp_path):
    assert not any(name.startswith("frozen") for name in trained.weights("best")) and "valid/frechet" in trained.history
    scores = call("eval", trained.path, "--json")
    baseline = scores["baseline"]
    assert {"digit_accuracy", "edit_accuracy"} < scores.keys() and scores["features"].startswith("random")
    assert scores["psnr"] < baseline["psnr_autoencoder"] and scores["frechet"] > baseline["frechet_autoencoder"]
    assert baseline["psnr_mean_of_edits"] == pytest.approx(13.29, abs=0.01) and baseline["edit_copy"] <= 0.5

    np.savez(tmp_path / "far.npz", mu=np.full(128, 100), sigma=np.eye(128))
    assert evaluate(trained, reference=tmp_path / "far.npz")["frechet"] == pytest.approx(128e4, rel=0.05)


def test_sample_processes_a_folder(call, trained, tmp_path):
    (tmp_path / "in" / "text2image").mkdir(parents=True)
    picture(0, (64, 32)).save(tmp_path / "in" / "wide.JPG")
    picture(1).save(tmp_path / "in" / "text2image" / "word.png")

    def results(*flags):
        assert (
            call("sample", trained.path, "--data", tmp_path / "in", "--out", tmp_path / "in", *flags, "--json")[
                "examples"
            ]
            == 2
        )
        return [np.asarray(PIL.Image.open(tmp_path / "in" / f"{n}.generated.png")) for n in ("wide", "text2image_word")]

    (wide, word), (wide_without, word_without) = results(), results("--no-edit")
    assert wide.shape == (8, 16, 3) and np.array_equal(word, word_without) and not np.array_equal(wide, wide_without)
    assert sample(trained, tmp_path / "own")["examples"] == 8


def test_the_paper_preset_builds_on_the_meta_device():
    with torch.device("meta"):
        recipe = FlowInOne(Config())
    assert count_parameters(recipe.encoder) + count_parameters(recipe.velocity) == 1_370_173_880
    assert 330e6 < count_parameters(recipe.tower) < 340e6


def tiny_janus(folder):
    import transformers as hf

    vision = dict(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=16, patch_size=8, projection_dim=12
    )
    text = dict(
        model_type="llama",
        hidden_size=12,
        intermediate_size=4,
        num_hidden_layers=1,
        num_attention_heads=1,
        vocab_size=9,
    )
    codes = dict(num_embeddings=4, base_channels=32, latent_channels=4, channel_multiplier=[1], num_res_blocks=1)
    config = hf.JanusConfig(
        vision_config=vision, text_config=text, vq_config=codes | dict(projection_dim=12, image_token_embed_dim=12)
    )
    model = hf.JanusForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    return model.model


def test_the_paper_presets_code_trains_reduced_with_janus_and_a_kl_autoencoder(pairs, tmp_path):
    import diffusers

    janus = tiny_janus(tmp_path / "janus")
    (tmp_path / "janus" / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.25] * 3}))
    blocks = dict(down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2)
    vae = diffusers.AutoencoderKL(**blocks, block_out_channels=[4, 4], norm_num_groups=2).eval()
    vae.save_pretrained(tmp_path / "vae")
    parts = dict(
        embedder=tmp_path / "janus", autoencoder=tmp_path / "vae", encoder_layers=1, encoder_tokens=2, tower_layers=1
    )
    setup = experiment(pairs, "paper", **TINY | parts)

    batch = setup.recipe.collate([setup.train[0]])
    found = setup.recipe.frozen(batch)
    assert found["features"].shape == (1, 4, 12)
    torch.testing.assert_close(
        found["features"], janus.get_image_features((batch["view"] / 255 - 0.25) / 0.5).pooler_output
    )
    torch.testing.assert_close(found["latent"][:, 0], 0.2301 * vae.encode(batch["target"] / 127.5 - 1).latent_dist.mean)

    run = setup.fit(out=tmp_path / "run", steps=2, batch_size=2)
    assert run.settings["precision"] == "bf16" and "train/skipped" not in run.history
    assert run.load("best", ema=0.9999).generate(batch).shape == (1, 3, 16, 16)


def test_latents_are_shifted_unless_the_run_began_in_release_0_1(pairs, tmp_path):
    import diffusers

    vae = diffusers.AutoencoderKL(block_out_channels=[2], norm_num_groups=1, scaling_factor=0.5, shift_factor=3.0)
    vae.save_pretrained(tmp_path / "vae")
    tiny = TINY | dict(autoencoder=tmp_path / "vae", image_size=8, widths=(8, 4), valid_frechet=False)

    def shift_in(latents, targets):
        unshifted = vae.encode(targets / 127.5 - 1).latent_dist.mean
        return pytest.approx((unshifted - latents[:, 0] / 0.5).mean().item(), abs=0.01)

    for name, preset, start, shift in [
        ("old", "demo-0.1", None, 0),
        ("new", "demo", None, 3),
        ("from-old", "demo", tmp_path / "old", 0),
    ]:
        setup = experiment(pairs, preset, init_from=start, **tiny)
        cached = setup.recipe.collate([setup.train[0]])
        assert shift_in(cached["latent"], cached["target"]) == shift
        run = setup.fit(out=tmp_path / name, steps=1, batch_size=2)
        assert shift_in(run.load().frozen.autoencoder.encode(cached["target"] / 255), cached["target"]) == shift
    for file, part, prefix in [("run.json", "recipe", ""), ("identity.json", "facts", "config.")]:
        record = json.loads((tmp_path / "old" / file).read_text())
        del record[part].get("config", record[part])[f"{prefix}latent_shift"]  # as release 0.1 wrote them
        (tmp_path / "old" / file).write_text(json.dumps(record))
    assert tl.Run(tmp_path / "old").load().frozen.autoencoder.shift == 0
    assert experiment(pairs, init_from=tmp_path / "old", **tiny).recipe.frozen.autoencoder.shift == 0

    with pytest.raises(ValueError, match="config.latent_shift"):
        experiment(pairs, **tiny).fit(out=tmp_path / "old", steps=2, batch_size=2)
    assert experiment(pairs, "demo-0.1", **tiny).fit(out=tmp_path / "old", steps=2, batch_size=2).step == 2


@pytest.mark.parametrize("name, shape", [("microsoft/resnet-18", (4, 512)), ("facebook/dinov2-small", (17, 384))])
def test_published_embedders(downloadable, name, shape):
    assert vision_model(downloadable(name), None, "embedder")(torch.rand(1, 3, 64, 64)).shape == (1, *shape)


def test_the_eight_bit_optimiser_resumes(pairs, tmp_path):
    pytest.importorskip("bitsandbytes", reason="the 8bit extra is not installed")

    def fit(name, steps):
        return experiment(pairs, **TINY, optimizer="adamw8bit").fit(
            out=tmp_path / name, steps=steps, schedule="constant", warmup=0
        )

    fit("resumed", 2)
    assert_close_weights(fit("resumed", 4), fit("whole", 4))


def test_inception_features(trained, monkeypatch):
    inception = pytest.importorskip("pytorch_fid.inception", reason="the fid extra is not installed")
    random = inception._inception_v3(num_classes=1008, aux_logits=False, weights=None).state_dict()
    monkeypatch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: random)
    scores = evaluate(trained, judge="inception", limit=2)
    assert scores["features"] == "Inception v3 pool-3" and scores["frechet"] > 0
