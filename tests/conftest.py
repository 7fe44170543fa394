import shutil

import pytest
from support.checkpoints import save_checkpoint
from support.serving import in_a_thread, load_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Shared: never change it."""
    return save_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy to change."""
    return shutil.copytree(tiny, tmp_path / "checkpoint")


@pytest.fixture(scope="module")
def model(checkpoint, platform):
    """This, `engine` and `server` load the `checkpoint` that their test module defines."""
    return load_tiny(checkpoint, platform)


@pytest.fixture(scope="module")
def engine(checkpoint, platform):
    return load_tiny(checkpoint, platform)._engine


@pytest.fixture(scope="module")
def server(engine):
    with in_a_thread(engine) as client:
        yield client
