"""No model runs in these tests."""

from functools import cache

import pytest
from support.chats import (
    save_sentencepiece_tokenizer,
)
from support.families import Family

from zoo_runner.checkpoint.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    return cache(lambda name, marked="added": Family(tmp_path_factory.mktemp("t"), name, marked))


@pytest.fixture(scope="session")
def pieces(tmp_path_factory):
    save_sentencepiece_tokenizer(folder := tmp_path_factory.mktemp("t"), "{{messages[0].content}}")
    return Tokenizer(folder)
