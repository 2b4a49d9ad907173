"""Train generative models from a notebook. Names load on first use, so importing this package is instant."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from .builtin import import_checkpoint as import_checkpoint
    from .engine.contract.callbacks import Callback as Callback
    from .engine.contract.callbacks import EarlyStopping as EarlyStopping
    from .engine.contract.callbacks import Plateau as Plateau
    from .engine.contract.callbacks import Training as Training
    from .engine.contract.cluster import Slurm as Slurm
    from .engine.contract.inner import inner_steps as inner_steps
    from .engine.contract.inner import private_copy as private_copy
    from .engine.contract.inner import rate_groups as rate_groups
    from .engine.contract.inner import reptile as reptile
    from .engine.contract.previews import Audio as Audio
    from .engine.contract.previews import Histogram as Histogram
    from .engine.contract.previews import Image as Image
    from .engine.contract.previews import Mel as Mel
    from .engine.contract.previews import Table as Table
    from .engine.contract.previews import Text as Text
    from .engine.contract.previews import Video as Video
    from .engine.contract.recipe import Loss as Loss
    from .engine.contract.recipe import Phase as Phase
    from .engine.contract.recipe import Recipe as Recipe
    from .engine.contract.recipe import batch_noise as batch_noise
    from .engine.contract.recipe import gather as gather
    from .engine.contract.recipe import progress as progress
    from .engine.data.order import ByLength as ByLength
    from .engine.data.order import Mix as Mix
    from .engine.data.tar_shards import Shards as Shards
    from .engine.data.tar_shards import ShardWriter as ShardWriter
    from .engine.launch.own_loop import log as log
    from .engine.launch.own_loop import stopping as stopping
    from .engine.session.check import check as check
    from .engine.session.experiment import Experiment as Experiment
    from .engine.session.experiment import Stages as Stages
    from .engine.session.fit import fit as fit
    from .engine.session.launch import launch as launch
    from .engine.session.run import Run as Run
    from .engine.store.directory import RunFailed as RunFailed
    from .engine.store.export import load as load
    from .lab.compare import compare as compare
    from .lab.compare import grid as grid
    from .lab.listing import runs as runs

_MODULES = {
    "builtin": ["import_checkpoint"],
    "engine.contract.callbacks": ["Callback", "EarlyStopping", "Plateau", "Training"],
    "engine.contract.cluster": ["Slurm"],
    "engine.contract.inner": ["inner_steps", "private_copy", "rate_groups", "reptile"],
    "engine.contract.previews": ["Audio", "Histogram", "Image", "Mel", "Table", "Text", "Video"],
    "engine.contract.recipe": ["Loss", "Phase", "Recipe", "batch_noise", "gather", "progress"],
    "engine.data.order": ["ByLength", "Mix"],
    "engine.data.tar_shards": ["Shards", "ShardWriter"],
    "engine.launch.own_loop": ["log", "stopping"],
    "engine.session.check": ["check"],
    "engine.session.experiment": ["Experiment", "Stages"],
    "engine.session.fit": ["fit"],
    "engine.session.launch": ["launch"],
    "engine.session.run": ["Run"],
    "engine.store.directory": ["RunFailed"],
    "engine.store.export": ["load"],
    "lab.compare": ["compare", "grid"],
    "lab.listing": ["runs"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
# A star import leaves out the lab's names, which are common words and need pandas and matplotlib.
# It also leaves out `log`, which would hide the logarithm of an earlier import.
__all__ = sorted(name for name, module in _HOMES.items() if not module.startswith("lab.") and name != "log")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainlab' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return [*_HOMES, "__version__"]
