import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["LOKY_MAX_CPU_COUNT"] = "1"  # threads of an Engine on CPU; tests run side by side

from functools import cache
from pathlib import Path

import onnxruntime
import pytest
import torch
from checkpoints import CASES, SMOLLM2, make_checkpoint
from folders import copy, exported
from huggingface_hub import snapshot_download

HAS_CUDA = "CUDAExecutionProvider" in onnxruntime.get_available_providers() and torch.cuda.is_available()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not HAS_CUDA:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and the cuda extra"))


@pytest.fixture(scope="session")
def case(tmp_path_factory):
    """The checkpoint folder of a name in CASES. Shared between tests: copy it before you change it."""

    @cache
    def make(name, on_grid=False):
        wide = {"moe_intermediate_size": 128} if on_grid else {}  # so that a group of 128 fits an expert
        return make_checkpoint(tmp_path_factory.mktemp(name), on_grid=on_grid, **CASES[name] | wide)

    return make


@pytest.fixture
def model(request, case, tmp_path):
    """A copy, free to change, of the checkpoint that the test's module names in CASE."""
    return copy(case, request.module.CASE, tmp_path)


@pytest.fixture(scope="module")
def clean(request, case, tmp_path_factory):
    """What that checkpoint exports to, untouched."""
    return exported(case(request.module.CASE), tmp_path_factory.mktemp("clean"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def smollm2():
    """A real chat checkpoint. MOBIUS_TEST_SMOLLM2 names a local copy, for a machine with no network."""
    local = os.environ.get("MOBIUS_TEST_SMOLLM2")
    return Path(local or snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


@pytest.fixture(scope="session")
def shared():
    """Published configs and tokenizers, which are not ours to redistribute, in a folder beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("no folder of published configs and tokenizers beside the checkout")
    return folder
