import pytest

from tests.support.chat import Puppet, chat_model


@pytest.fixture(scope="session")
def chat_folder(tiny_models, tmp_path_factory):
    return chat_model(tiny_models, tmp_path_factory.mktemp("chat") / "model")


@pytest.fixture
def puppet(chat_folder):
    puppet = Puppet(chat_folder)
    with puppet.engine:
        yield puppet
