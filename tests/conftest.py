import os

import pytest

# Exact comparisons are made on the CPU. Tests marked `gpu` run their scripts with the devices as they were.
VISIBLE_DEVICES = os.environ.get("CUDA_VISIBLE_DEVICES")
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture
def gpu_environment():
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    return environment if VISIBLE_DEVICES is None else environment | {"CUDA_VISIBLE_DEVICES": VISIBLE_DEVICES}


@pytest.fixture
def real_data():
    from toys import DATA

    if not (DATA / "segmentation").is_dir():
        pytest.skip(f"no real data in {DATA}; set TRAINLAB_DATA")
    return DATA / "segmentation"
