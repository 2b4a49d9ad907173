"""Train generative models from a notebook. Names load on first use, so importing this package is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from .engine.data import ByLength as ByLength
    from .engine.experiment import Experiment as Experiment
    from .engine.export import load as load
    from .engine.failures import RunFailed as RunFailed
    from .engine.fit import fit as fit
    from .engine.inner import inner_steps as inner_steps
    from .engine.inner import private_copy as private_copy
    from .engine.inner import rate_groups as rate_groups
    from .engine.inner import reptile as reptile
    from .engine.mix import Mix as Mix
    from .engine.previews import Audio as Audio
    from .engine.previews import Image as Image
    from .engine.previews import Mel as Mel
    from .engine.previews import Text as Text
    from .engine.previews import Video as Video
    from .engine.recipe import Loss as Loss
    from .engine.recipe import Phase as Phase
    from .engine.recipe import Recipe as Recipe
    from .engine.recipe import batch_noise as batch_noise
    from .engine.recipe import gather as gather
    from .engine.recipe import progress as progress
    from .engine.rehearsal import check as check
    from .engine.run import Run as Run
    from .engine.shards import Shards as Shards
    from .engine.shards import ShardWriter as ShardWriter
    from .engine.stages import Stages as Stages
    from .lab.compare import compare as compare
    from .lab.compare import grid as grid
    from .lab.compare import runs as runs

_MODULES = {
    "engine.data": ["ByLength"],
    "engine.experiment": ["Experiment"],
    "engine.export": ["load"],
    "engine.failures": ["RunFailed"],
    "engine.fit": ["fit"],
    "engine.inner": ["inner_steps", "private_copy", "rate_groups", "reptile"],
    "engine.mix": ["Mix"],
    "engine.previews": ["Audio", "Image", "Mel", "Text", "Video"],
    "engine.recipe": ["Loss", "Phase", "Recipe", "batch_noise", "gather", "progress"],
    "engine.rehearsal": ["check"],
    "engine.run": ["Run"],
    "engine.shards": ["Shards", "ShardWriter"],
    "engine.stages": ["Stages"],
    "lab.compare": ["compare", "grid", "runs"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
# A star import leaves out the lab's names, which are common words and need pandas and matplotlib.
__all__ = sorted(name for name, module in _HOMES.items() if module.startswith("engine."))


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainlab' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
