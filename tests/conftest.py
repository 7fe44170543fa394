import shutil

import pytest
from support.checkpoints import save_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Shared: never change it."""
    return save_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def folder(tiny, tmp_path):
    """A copy to change."""
    return shutil.copytree(tiny, tmp_path / "checkpoint")
