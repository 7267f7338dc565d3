import functools

import pytest

import litert_lm as lm
from tests.support import media


@pytest.fixture(scope="session")
def multimodal(tmp_path_factory):
    """Gives the folder of a model by its name. Tests must not change it."""
    return functools.cache(lambda name: media.multimodal_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def device(backend):
    return lm.Backend.GPU() if backend == "gpu" else lm.Backend.CPU()
