import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import zoo_core
from zoo_core.testing import (
    Conformance,
    assert_agrees_with_transformers,
    edit_tensors,
    plant,
    save_checkpoint,
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
TINY = {
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "rope_theta": 1000000,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
LLAMA3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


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
    plugin = "zoo-llama"
    config = TINY
    compiled = ("smollm2-135m",)


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_word_embeddings": True},
        {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, **LLAMA3}, "head_dim": 64},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}, "num_key_value_heads": 6},
    ],
)
def test_agrees_with_transformers_in_fp32(tmp_path, platform, changes):
    save_checkpoint(tmp_path, TINY, **changes)
    assert_agrees_with_transformers(tmp_path, platform=platform)


def test_an_old_checkpoint_that_stores_rope_frequencies(tmp_path, platform):
    save_checkpoint(tmp_path, TINY)
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.zeros(8)}
    edit_tensors(tmp_path, lambda tensors: tensors.update(stale))
    assert_agrees_with_transformers(tmp_path, 3, platform=platform)


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2s_greedy_tokens_equal_transformers_in_fp32(platform):
    model = zoo_core.load("smollm2-135m", platform=platform, dtype="float32")
    (completion,) = model.generate([QUESTION], max_tokens=16, chat=True)
    inputs = AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template(
        [{"role": "user", "content": QUESTION}], add_generation_prompt=True, return_tensors="pt"
    )
    reference = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    expected = reference.generate(**inputs, max_new_tokens=16, do_sample=False)
    assert completion.token_ids == expected[0, inputs["input_ids"].shape[1] :].tolist()
    assert "Rayleigh scattering" in completion.text


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2_passes_every_layer_and_the_logit_gate(platform):
    report = zoo_core.validate("smollm2-135m", SMOLLM2, platform)
    assert report.verdict == "pass", report.first_failure
    assert not report.reductions
    assert {check.layer for check in report.checks} == {None, *range(30)}
    gate = [check.limit for check in report.checks if check.stage == "logits"]
    assert gate
    assert None not in gate


@pytest.mark.slow
@pytest.mark.hub
def test_smollm2_passes_in_w8a8_and_a_neighbours_scale_does_not(platform, monkeypatch, tmp_path):
    options = {"quantization": "w8a8", "layers": 1, "prompt_len": 30, "batch": 1}
    assert zoo_core.validate(SMOLLM2, None, platform, **options).verdict == "pass"
    target = "zoo_core.ops.int8:quantized_weights"
    plant(monkeypatch, tmp_path, target, "view(1, -1)", "view(1, -1).roll(1)")
    failure = zoo_core.validate(SMOLLM2, None, platform, **options).first_failure
    assert (failure.layer, failure.stage) == (0, "attention")
