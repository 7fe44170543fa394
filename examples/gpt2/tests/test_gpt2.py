import pytest

import zoo_core
from zoo_core.testing import Conformance

TINY = {"vocab_size": 256, "n_positions": 512, "n_embd": 96, "n_layer": 2, "n_head": 4}


@pytest.mark.slow_inherited(
    "test_its_logic_holds_on_its_twin",
    "test_no_launch_races",
    "test_it_agrees_with_its_reference[float32]",
    "test_it_agrees_with_its_reference_in_w8a8",
    "test_it_agrees_with_its_reference_across_ranks",
    "test_every_kernel_keeps_the_hardware_rules_and_agrees_with_sim",
    "test_every_kernel_compiles",
)
class TestConformance(Conformance):
    plugin = "zoo-gpt2"
    config = TINY | {"model_type": "gpt2"}


@pytest.mark.hub
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_trained_weights_validate(dtype):
    report = zoo_core.validate("openai-community/gpt2", dtype=dtype, prompt_len=40, batch=2)
    assert report.verdict == "pass", report.first_failure
