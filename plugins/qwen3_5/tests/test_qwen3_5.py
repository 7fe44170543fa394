import pytest

import zoo_core
import zoo_qwen3_5.model  # so that planted bugs reach its imports
from zoo_core.testing import (
    Conformance,
    assert_agrees_with_transformers,
    assert_ops_agree,
    edit_tensors,
    plant,
    save_checkpoint,
)

PLUGIN = zoo_qwen3_5.__name__
LINEAR, FULL = "linear_attention", "full_attention"
TINY = {
    "model_type": "qwen3_5_text",
    "vocab_size": 256,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "layer_types": [LINEAR, FULL],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "max_position_embeddings": 8192,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
}
EXPERTS = {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 10,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 80,
}
GEOMETRIES = {
    "tiny": {},
    "equal heads, tied, full attention first": {
        "num_hidden_layers": 3,
        "layer_types": [FULL, LINEAR, LINEAR],
        "linear_num_value_heads": 2,
        "linear_conv_kernel_dim": 2,
        "tie_word_embeddings": True,
    },
    "three value heads a key head, odd sizes": {
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 24,
        "linear_value_head_dim": 40,
        "linear_conv_kernel_dim": 5,
        "head_dim": 32,
        "rope_parameters": {**TINY["rope_parameters"], "partial_rotary_factor": 0.5},
    },
}


@pytest.mark.slow_inherited(
    "test_its_logic_holds_on_its_twin",
    "test_no_launch_races",
    "test_it_agrees_with_its_reference_across_ranks",
    "test_every_kernel_keeps_the_hardware_rules_and_agrees_with_sim",
    "test_every_kernel_compiles",
)
class TestConformance(Conformance):
    plugin = "zoo-qwen3-5"
    config = TINY | {"max_position_embeddings": 512}
    compiled = ("qwen3.5-4b",)
    speculative = "mtp"
    sim_prompts = (130, 2)  # the state is then carried from one chunk to the next


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("qwen3_5"), TINY)


@pytest.mark.parametrize(
    "geometry",
    [
        pytest.param(geometry, marks=pytest.mark.slow) if geometry != "tiny" else geometry
        for geometry in GEOMETRIES
    ],
)
def test_agrees_with_transformers_in_fp32(tmp_path, platform, geometry):
    save_checkpoint(tmp_path, TINY, **GEOMETRIES[geometry])
    assert_agrees_with_transformers(tmp_path, 200, (1, 3, 128, 129, 200), platform=platform)


def test_experts_and_biases_agree_with_transformers(tmp_path, platform):
    save_checkpoint(tmp_path, TINY | EXPERTS, attention_bias=True)
    assert_agrees_with_transformers(tmp_path, 20, platform=platform)


@pytest.mark.slow
def test_experts_in_w8a8_on_two_ranks(tmp_path, platform):
    save_checkpoint(tmp_path, TINY | EXPERTS)
    options = {"quantization": "w8a8", "tensor_parallel_size": 2, "layers": 1, "prompt_len": 20}
    report = zoo_core.validate(tmp_path, None, platform, **options)
    assert report.verdict == "pass", report.first_failure


def test_each_op_agrees_with_its_naive_version(tmp_path, platform):
    odd = TINY | GEOMETRIES["three value heads a key head, odd sizes"]
    assert_ops_agree(tmp_path, odd, platform=platform)


@pytest.mark.slow
def test_a_long_prompt_does_not_drift(tiny, platform):
    assert_agrees_with_transformers(tiny, 2049, platform=platform)


def test_prefill_is_exact_under_the_strongest_published_decay(tmp_path, platform):
    def decay_at_once(tensors):
        tensors["model.layers.0.linear_attn.A_log"][:] = 4.9
        tensors["model.layers.0.linear_attn.dt_bias"][:] = 4

    edit_tensors(save_checkpoint(tmp_path, TINY), decay_at_once)
    assert_agrees_with_transformers(tmp_path, 200, platform=platform)


@pytest.mark.slow
def test_the_twin_reaches_that_decay(tiny, monkeypatch, tmp_path):
    options = {"twin": "logic", "only": "0:attention"}
    assert zoo_core.validate(tiny, **options).verdict == "pass"
    plant(monkeypatch, tmp_path, f"{PLUGIN}.kernels.chunked:delta_sums", "_LEAST_LOG_DECAY", "-1e9")
    assert zoo_core.validate(tiny, **options).verdict == "fail"


@pytest.mark.parametrize("end", [248044, 248046])
def test_either_end_token_stops_generation(tmp_path, platform, end):
    def always_say_it(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 1000
        tensors["lm_head.weight"][end, 0] = 1000

    sizes = {"vocab_size": 248047, "hidden_size": 16, "eos_token_id": 248044}
    save_checkpoint(tmp_path, TINY, num_hidden_layers=1, layer_types=[FULL], **sizes)
    edit_tensors(tmp_path, always_say_it)
    (completion,) = zoo_core.load(tmp_path, platform=platform).generate([[5]])
    assert (completion.token_ids, completion.finish_reason) == ([end], "stop")


BUGS = {
    "the state is dropped between chunks": (
        f"{PLUGIN}.kernels.chunked:delta_scan",
        "state[:] = after",
        "state[:] = after * 0.0",
        220,  # the first token of the second tile of a chunk that starts at 92
    ),
    "the convolution's history is lost": (
        "zoo_core.layers.convolution:CausalConv1d",
        "self.step.clear_new_sequences(self.history, 4 * self.lag)",
        "self.history.zero_()",
        5,  # the shortest prompt's first decoded token
    ),
    "a plain weight in place of 1 + weight": (
        f"{PLUGIN}.model:decoder",
        "spec, offset=_OFFSET",
        "spec",
        0,
    ),
    "a new sequence finds the last one's state": (
        f"{PLUGIN}.delta_net:DeltaRule",
        "step.clear_new_sequences(states, self.copies * heads.state_rows)",
        "pass",
        0,
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_named(tiny, platform, monkeypatch, tmp_path, bug):
    *edit, position = BUGS[bug]
    plant(monkeypatch, tmp_path, *edit)
    sizes = {"layers": 1, "prompt_len": 230, "batch": 3, "decode_steps": 2}
    failure = zoo_core.validate(tiny, None, platform, **sizes).first_failure
    assert (failure.layer, failure.stage, failure.position) == (0, "attention", position)
