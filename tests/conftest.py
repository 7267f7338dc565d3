"""Fixtures that all tests share."""

import os
import tarfile
from pathlib import Path

import pytest

from litert_lm.errors import NoAdapterError
from tests.support.models import ARCHIVE, SMOLLM2

pytest_plugins = ["tests.support.engines"]


@pytest.fixture(scope="session")
def tiny_models(tmp_path_factory):
    """The folder of NAME.litertlm, NAME.golden.json and NAME.hf/. Tests must not change it."""
    if folder := os.environ.get("LITERT_LM_TINY_MODELS"):
        return Path(folder)
    folder = tmp_path_factory.mktemp("tiny-models")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="session")
def smollm2():
    """The folder of the real SmolLM2-135M-Instruct, which is downloaded once."""
    from litert_lm.loading.locate import locate

    return locate(SMOLLM2)


@pytest.fixture(scope="session")
def gpu_adapter():
    """The WebGPU adapter's DeviceInfo. Without one the test is skipped, or fails under CI."""
    from litert_lm.backends.webgpu import find_adapter

    try:
        return find_adapter()
    except NoAdapterError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture(scope="session", params=["cpu", "gpu"])
def backend(request):
    """Each back end's name."""
    if request.param == "gpu":
        request.getfixturevalue("gpu_adapter")
    return request.param


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    """Points the default `cache_dir` at an empty folder, for subprocesses too. Downloads stay where they are."""
    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LITERT_LM_CACHE_DIR", str(folder))
        yield folder
