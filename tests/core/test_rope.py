import pytest
import torch
from transformers import DeepseekV3Config, GptOssConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from zoo_core.plugin.rope import Rope, RopeSettings

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0}
STRETCHED = DeepseekV3Config(
    max_position_embeddings=163840,
    rope_parameters={**YARN, "original_max_position_embeddings": 4096},
)


@pytest.mark.parametrize("config", [STRETCHED, GptOssConfig()], ids=["deepseek-v3", "gpt-oss"])
def test_yarns_frequencies_are_transformers_to_the_last_bit(config):
    theirs, _ = ROPE_INIT_FUNCTIONS["yarn"](config, "cpu")
    rope = Rope(config.head_dim, RopeSettings(**config.rope_parameters))
    assert torch.equal(rope.frequencies(), theirs)
