"""Takes one built-in recipe through all that it does. `test_simulated_recipes.py` runs this on the simulated device."""

import json
import math
from collections import Counter
from importlib import import_module
from pathlib import Path

import numpy as np
import soundfile
import torch

import trainlab as tl
from trainlab.recipes.portrait.helpers import Vgg19
from trainlab.recipes.portrait.synthetic import drawn_face
from trainlab.recipes.speech.synthetic import say

# Beside those that the simulator knows, these are the operators that `torch.use_deterministic_algorithms` lists as
# having no deterministic form on CUDA. Of NLLLoss, only the form for pictures is affected.
NOT_DETERMINISTIC = {
    *(f"upsample_{mode}_backward" for mode in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *(f"reflection_pad{n}d_backward" for n in (1, 2, 3)),
    *(f"{kind}_max_pool{n}d_backward" for kind in ("adaptive", "fractional") for n in (2, 3)),
    *("_upsample_bicubic2d_aa_backward", "avg_pool3d_backward", "_adaptive_avg_pool3d_backward"),
    *("grid_sampler_3d_backward", "max_unpool2d", "max_unpool3d", "nll_loss2d_forward", "_ctc_loss_backward"),
    *("put_", "histc", "median"),
}


class CountWaits(tl.Callback):
    """Counts from the start of step 2 to the start of step 3, in which nothing is logged or saved."""

    def __init__(self, simulated):
        self.simulated = simulated

    def before_step(self, training):
        if training.step == 2:
            self.simulated.waits.clear()
            self.simulated.launches.clear()
        if training.step == 3:
            self.waits, self.launches = Counter(self.simulated.waits), self.simulated.launches.total()


class Tour:
    """A tour that is not `thorough` saves time by leaving out variants."""

    def __init__(self, simulated, recipe, folder, thorough):
        self.simulated, self.folder, self.thorough, self.report = simulated, folder, thorough, {}
        self.commands = import_module(f"trainlab.recipes.{recipe}.commands")

    def train(self, name, data=None, batch_size=2, **config):
        """Three steps of two microbatches each, and then a validation and previews."""
        setup, counter = self.commands.experiment(data, **config), CountWaits(self.simulated)
        setup.valid = torch.utils.data.Subset(setup.valid, [0])
        settings = dict(steps=3, batch_size=batch_size, micro_batch=batch_size // 2, warmup=0, precision="bf16")
        settings |= dict.fromkeys(["log_every", "valid_every", "sample_every", "save_every"], 100)
        run = setup.fit(out=self.folder / name, callbacks=[counter], **settings)
        assert run.status == "finished" and run.previews() and "train/skipped" not in run.history
        assert math.isfinite(run.latest["train/loss"]) and math.isfinite(run.latest["valid/loss"])
        waits = {f"{where} ({what})": count for (what, where), count in counter.waits.items()}
        self.report[name] = {"waits": waits, "launches": counter.launches}
        return run

    def on_device(self, command, *arguments, **options):
        self.simulated.launches.clear()
        result = command(*arguments, **options)
        assert self.simulated.launches.total(), f"{command.__name__} did not use the device"
        return result

    def evaluate(self, run, metric, **options):
        assert math.isfinite(self.on_device(self.commands.evaluate, run, **options)[metric])

    def sample(self, run, **options):
        assert self.on_device(self.commands.sample, run, self.folder / "samples", **options)["examples"]


def text(tour):
    import tokenizers
    import transformers

    lines = [f"line {n}" for n in range(100)]
    (data := tour.folder / "lines.txt").write_text("\n".join(lines))
    (pieces := tokenizers.ByteLevelBPETokenizer()).train_from_iterator(lines, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer)
    judge = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=400, n_embd=4, n_layer=1, n_head=1))
    for part in (tokenizer, judge):
        part.save_pretrained(tour.folder / "judge")

    tiny = dict(max_length=8, width=8, blocks=1, heads=2, local_heads=1, condition=4, sample_steps=3, batch_size=4)
    variants = {
        "flex": dict(infill=0.5),
        "mdm": dict(mode="mdm", sampler="confidence", window=True),
        "ar": dict(mode="ar"),
    }
    if tour.thorough:
        variants["flex-counts"] = dict(gap_head="count", infill=0, local_heads=0, sampler="tau")
    for name, changes in variants.items():
        run = tour.train(name, data, **tiny | changes)
        judge = str(tour.folder / "judge") if name == "ar" else None
        tour.evaluate(run, "bits_per_token", samples=2, draws=1, limit=2, judge=judge)
        tour.sample(run, samples=2, prompt="" if name == "flex-counts" else "l")


def segmentation(tour):
    tiny = dict(image_size=16, width=4, multipliers=(1,), latent_widths=(2,), respacing="2", ensemble=2)
    published = dict(target="noise", learn_sigma=True, sampler="ddpm", timestep_sampler="loss-second-moment")
    variants = {"uniform": dict(eta=0.5, valid_samples=2)} | ({"loss-aware": published} if tour.thorough else {})
    for name, changes in variants.items():
        run = tour.train(name, **tiny | changes)
        tour.evaluate(run, "ged", samples=2, limit=2)
        tour.sample(run, limit=1)


def speech(tour):
    for split, takes in dict(train=2, val=1, test=1).items():
        for voice in ("high", "low"):
            (folder := tour.folder / "clips" / split / voice).mkdir(parents=True)
            for take in range(takes):
                soundfile.write(folder / f"{take}.wav", *say("ai", voice, take + len(split)))
    tiny = dict(bins=13, width=16, heads=2, depths=(0, 1, 0, 1, 0), sample_steps=1, clusters=4)
    run = tour.train("speech", tour.folder / "clips", **tiny)
    tour.evaluate(run, "mel_l1", samples=1, limit=2)
    tour.sample(run, limit=1)


def image(tour):
    import diffusers

    vae = diffusers.AutoencoderKL(block_out_channels=[2], norm_num_groups=1, shift_factor=0.1)
    vae.save_pretrained(tour.folder / "vae")
    tiny = dict(embedder="random", embedder_layer=0, embedder_size=16, image_size=8, synthetic_pairs=4, sample_steps=1)
    tiny |= dict(encoder_width=8, encoder_heads=2, encoder_hidden=8, tower_width=4, widths=(8, 4), depths=(1, 1))
    published = dict(autoencoder=tour.folder / "vae", cache=False, checkpointing=True, tower_layers=1, image_size=16)
    variants = {"cached": {}} | ({"published": published} if tour.thorough else {})
    for name, changes in variants.items():
        run = tour.train(name, **tiny | changes, heads=2, batch_size=4)
        tour.evaluate(run, "frechet", limit=2, guidance=1)
        tour.sample(run, limit=1, guidance=1)


def portrait(tour):
    for person in range(4):
        for name in ("imgs", "ldmks"):
            (tour.folder / f"people/p{person}/{name}").mkdir(parents=True)
        for frame in range(4):
            picture, landmarks = drawn_face(person, 4 * frame, 32)
            picture.save(tour.folder / f"people/p{person}/imgs/{frame}.png")
            np.save(tour.folder / f"people/p{person}/ldmks/{frame}_ldmk.npy", landmarks)
    tiny = dict(image_size=32, motion_widths=(2,), code=2, warp_widths=(2, 2), warp_ups=1, hidden=2, support=2)
    tiny |= dict(critic_widths=(2, 2), source_widths=(2,) * 4, decoder_widths=(2,) * 4, inner_steps=1)
    tiny |= dict(identity="random", identity_layer=0, identity_size=16, identity_width=2, data=tour.folder / "people")
    tiny |= dict(perceptual="random", perceptual_layers=0)

    full = tour.train("full", **tiny, stage="full", scales=2, identity_weight=1)
    if tour.thorough:
        torch.save(Vgg19().state_dict(), vgg := tour.folder / "vgg19.pt")
        tour.train("warp", **tiny | dict(perceptual=vgg), stage="warp", warp_weight=1)
        tour.train("meta", **tiny, stage="meta", init_from=full.path, adversarial_weight=1)
        tour.train("adapt", **tiny, stage="adapt", init_from=full.path, person="p0")
    tour.evaluate(full, "l1_adapted", limit=2, adapt_steps=1)
    tour.sample(full)


def main(simulated, recipe, folder):
    """Once as on an ordinary GPU, and then in every variant without float64 and with deterministic algorithms."""
    simulated._NOT_DETERMINISTIC |= NOT_DETERMINISTIC
    report = {}
    for kind, is_strict in {"ordinary": False, "strict": True}.items():
        simulated.options["float64"] = not is_strict
        torch.use_deterministic_algorithms(is_strict)
        (place := Path(folder, kind)).mkdir()
        recipe(tour := Tour(simulated, recipe.__name__, place, thorough=is_strict))
        report |= {f"{name}, {kind}": found for name, found in tour.report.items()}
    Path(folder, "report.json").write_text(json.dumps(report))
