import tarfile

import pytest

from tests.support.models import GGUF_ARCHIVE


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """The folder of NAME.gguf files that llama.cpp's converter made from the tiny checkpoints."""
    folder = tmp_path_factory.mktemp("gguf")
    with tarfile.open(GGUF_ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder
