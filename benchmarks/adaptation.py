"""Does the portrait recipe's meta stage adapt faster than its full stage?

    python benchmarks/adaptation.py [--seeds 3]

For each seed the demo's first two stages are trained on the ORL faces. Three starts are then compared: Full, Meta, and
Full trained on for as many updates as Meta's inner loops made. Each start's rate is chosen on the validation people,
and its errors are those of the test people's unused frames.
"""

import argparse
from typing import Any

import numpy as np
from quality import DATA, ROOT, require_data

import trainlab as tl
from trainlab.recipes.portrait.commands import experiment
from trainlab.recipes.portrait.identities import gallery_for
from trainlab.recipes.portrait.people import read_people
from trainlab.recipes.portrait.scoring import adaptation_curves

FACES = DATA / "portrait" / "orl_faces.npz"
META_STEPS = 50  # more than the demo takes, to give meta-learning its chance
STEPS = [0, 2, 5, 10, 20]
RATES = [2.5e-4, 5e-4, 1e-3]


def starts(seed: int) -> dict[str, tl.Run]:
    def trained(name: str, start: tl.Run | None, changes: dict[str, Any], **settings: Any) -> tl.Run:
        setup = experiment(FACES, seed=seed, init_from=start and start.path, **changes)
        quiet = dict(sample_every=10**6, valid_every=10**6, overwrite=True)
        return setup.fit(out=ROOT / "runs" / "adaptation" / f"{name}-{seed}", **quiet, **settings)

    full = trained("full", trained("warp", None, dict(stage="warp")), dict(stage="full"))
    meta = trained("meta", full, dict(stage="meta"), steps=META_STEPS)
    config = meta.load().config
    updates = META_STEPS * meta.settings["batch_size"] * config.inner_steps
    as_the_inner_loop = dict(stage="full", adversarial_weight=0, optimizer="adam")
    longer = trained(
        "longer", full, as_the_inner_loop, steps=updates, batch_size=config.inner_batch, lr=config.inner_lr
    )
    return {"Full": full, "Meta": meta, "Full, longer": longer}


def curves(run: tl.Run, split: str, steps: list[int], lr: float) -> np.ndarray:
    """The errors by person and step."""
    model = run.load()
    model.fights = False  # every start adapts on the same loss
    people = read_people(FACES, model.generator.topology).split(split)
    return adaptation_curves(model, gallery_for(model, people), steps, lr)


def at_its_best_rate(runs: list[tl.Run]) -> tuple[float, np.ndarray]:
    """The rate, and the errors by seed, person and step."""
    lr = min(RATES, key=lambda lr: sum(curves(run, "val", [5], lr).mean() for run in runs))
    return lr, np.stack([curves(run, "test", STEPS, lr) for run in runs])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=3)
    seeds = range(parser.parse_args().seeds)
    require_data()
    trained = [starts(seed) for seed in seeds]
    for name in trained[0]:
        lr, errors = at_its_best_rate([runs[name] for runs in trained])
        print(f"{name}, lr {lr}: L1 at steps {STEPS} is {errors.mean(axis=(0, 1)).round(4).tolist()}")
        print(f"  at 5 steps, by seed: {errors[:, :, STEPS.index(5)].mean(axis=1).round(4).tolist()}", flush=True)
