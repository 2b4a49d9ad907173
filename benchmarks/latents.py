"""Do CIMD's prior and posterior networks help the segmentation demo?

    python benchmarks/latents.py [--seeds 3]

For each seed the demo is trained with them and without, from the same U-Net and on the same batches, and scored on the
test split of the LIDC crops.
"""

import argparse
from dataclasses import replace

import numpy as np
from quality import BENCHMARKS, ROOT, require_data, train_and_score

VARIANTS = {"with": "", "without": "--kl-weight 0"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=3)
    seeds, folder = range(parser.parse_args().seeds), ROOT / "runs" / "latents"
    require_data()
    found = {
        name: [
            train_and_score(replace(BENCHMARKS["segmentation"], flags=flags), folder / f"{name}-{seed}", seed, "test")
            for seed in seeds
        ]
        for name, flags in VARIANTS.items()
    }
    for metric in ("ged", "hm_iou", "ci", "training"):
        for name, runs in found.items():
            values = np.array([scores[metric] for scores in runs])
            print(f"{metric} {name} them: mean {values.mean():.3f}, by seed {values.round(3).tolist()}")
