from functools import partial

import pytest

from zoo_runner.testing.naive import assert_op_agrees


@pytest.fixture
def check(platform):
    """Launch an op, hold it to its naive version, and return its outputs."""
    return partial(assert_op_agrees, platform=platform)
