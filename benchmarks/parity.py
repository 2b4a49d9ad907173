"""Compare trainlab with what the code of a method's authors computes from the same weights.

    python benchmarks/parity.py RECIPE CASE_FOLDER...

Each case is written into the authors' container and imported as `trainlab import` does. The recipe's own code then
computes the network's outputs, the losses and the samples. The exit status is 0 only if every output is within the
case's tolerance. A JSON file of names and shapes, given in place of a folder, is converted on the meta device, which
shows that each tensor of a checkpoint of that size is accounted for.
"""

import argparse
import json
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from parity_checks.cases import Case

from trainlab.builtin import BUILTINS


def check(recipe: str, path: Path) -> bool:
    """Print the largest error of each output of one case, and say whether all are within their tolerance."""
    checks = import_module(f"parity_checks.{recipe}")
    print(path)
    if path.suffix == ".json":
        checks.published(layout := json.loads(path.read_bytes()), path.name)
        print(f"  all {len(layout)} tensors are accounted for")
        return True
    with tempfile.TemporaryDirectory() as scratch:
        comparisons = list(checks.compare(Case(path, Path(scratch))))
    for one in comparisons:
        kind, verdict = "absolute" if one.relative is None else "relative", "ok" if one.passes else "FAILED"
        print(f"  {one.name:36} {one.error:9.2e}  {kind} tolerance {one.tolerance:<7g} {verdict}")
    return bool(comparisons) and all(one.passes for one in comparisons)


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", choices=BUILTINS)
    parser.add_argument("cases", type=Path, nargs="+", metavar="CASE_FOLDER")
    given = parser.parse_args(words)
    try:
        verdicts = [check(given.recipe, path) for path in given.cases]
    except (ValueError, OSError) as error:
        print(f"parity: {error}", file=sys.stderr)
        return 2
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
