"""Packaging: the metadata and requirements are in settings.ini, the version in trainlab/__init__.py."""

from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup

here = Path(__file__).parent
parser = ConfigParser(interpolation=None)
parser.read(here / "settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
extras = {key.removesuffix("_requirements"): settings[key].split() for key in settings if key.endswith("_requirements")}
# BigVGAN's package brings its whole training stack, so its one test runs only where it is installed.
extras["dev"] = sorted({package for name, packages in extras.items() if name != "bigvgan" for package in packages})

setup(
    description=settings["description"],
    long_description=(here / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=" + settings["min_python"],
    packages=find_packages(include=["trainlab", "trainlab.*"]),
    install_requires=settings["requirements"].split(),
    extras_require=extras,
    entry_points={"console_scripts": settings["console_scripts"].split()},
)
