import pytest

import zoo_core
from zoo_core.testing import Conformance

TINY = {"vocab_size": 256, "n_positions": 512, "n_embd": 96, "n_layer": 2, "n_head": 4}


class TestConformance(Conformance):
    plugin = "zoo-gpt2"
    config = TINY | {"model_type": "gpt2"}


@pytest.mark.hub
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_trained_weights_validate(dtype):
    report = zoo_core.validate("openai-community/gpt2", dtype=dtype, prompt_len=40, batch=2)
    assert report.verdict == "pass", report.first_failure
