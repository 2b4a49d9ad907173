"""Packaging: the metadata and requirements are in settings.ini, the version in trainlab/__init__.py."""

import shutil
from configparser import ConfigParser
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

here = Path(__file__).parent
parser = ConfigParser(interpolation=None)
parser.read(here / "settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
extras = {key.removesuffix("_requirements"): settings[key].split() for key in settings if key.endswith("_requirements")}
# The others are large and serve one option each, so their tests run only where they are installed.
tested = ("dev", "lab", "hub", "medical", "speech", "vocos", "image", "portrait", "wandb", "tensorboard")
extras["dev"] = sorted({package for name in tested for package in extras[name]})


class WithStarters(build_py):
    """The experiments and the project's template travel in the wheel, for `trainlab new`."""

    def run(self) -> None:
        super().run()
        self.mkpath(folder := str(Path(self.build_lib, "trainlab", "starters")))
        for notebook in sorted(here.glob("nbs/experiments/*.ipynb")):
            self.copy_file(str(notebook), folder)
        leftovers = shutil.ignore_patterns(".*", "__pycache__", "_modidx.py", "runs")
        shutil.copytree(here / "template", Path(folder).with_name("template"), ignore=leftovers, dirs_exist_ok=True)


class WithData(Distribution):
    """An editable install leaves `data_files` out, unless it can ask for them by this name."""

    has_data = Distribution.has_data_files


setup(
    distclass=WithData,
    cmdclass={"build_py": WithStarters},
    package_data={"trainlab": ["py.typed", "presets-*.json", "lab/web/*"]},
    data_files=[("etc/jupyter/jupyter_server_config.d", ["jupyter-config/trainlab.json"])],  # serves the runs' pages
    description=settings["description"],
    long_description=(here / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=" + settings["min_python"],
    packages=find_packages(include=["trainlab", "trainlab.*"]),
    install_requires=settings["requirements"].split(),
    extras_require=extras,
    entry_points={"console_scripts": settings["console_scripts"].split()},
)
