import json
import shutil

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import zoo_core
import zoo_gpt_oss.model  # noqa: F401  (so that planted bugs reach its imports)
from zoo_core.testing import (
    Conformance,
    assert_agrees_with_transformers,
    edit_tensors,
    model_info,
    plant,
    save_checkpoint,
)

TINY = {
    "model_type": "gpt_oss",
    "vocab_size": 256,
    "hidden_size": 96,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "sliding_window": 20,
    "max_position_embeddings": 512,
}
MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
ODD = {
    "hidden_size": 80,
    "intermediate_size": 144,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "num_experts_per_tok": 5,
    "attention_bias": False,
    "layer_types": ["full_attention", "sliding_attention"],
    "sliding_window": 131,
    "tie_word_embeddings": True,
}


@pytest.mark.slow_inherited(
    "test_its_logic_holds_on_its_twin",
    "test_it_agrees_with_its_reference[float32]",
    "test_it_agrees_with_its_reference_in_w8a8",
    "test_it_agrees_with_its_reference_across_ranks",
    "test_every_kernel_keeps_the_hardware_rules_and_agrees_with_sim",
    "test_every_kernel_compiles",
    "test_no_launch_races",
    "test_a_sequence_does_not_depend_on_its_batch",
    "test_cached_decode_equals_prefill",
)
class TestConformance(Conformance):
    plugin = "zoo-gpt-oss"
    config = TINY | MXFP4


def test_the_reference_of_a_float_checkpoint_agrees_with_the_kernels(packed, platform):
    report = zoo_core.validate(packed[1], None, platform, "float32", prompt_len=30, batch=1)
    assert report.verdict == "pass", report.first_failure


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """A checkpoint in MXFP4, and the same values in FP32."""
    plain = save_checkpoint(tmp_path_factory.mktemp("gpt_oss") / "plain", TINY)
    folder, codes = shutil.copytree(plain, plain.with_name("packed")), {}

    def unpack(tensors):
        for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors[name].shape
            shape = experts, outputs, inputs // 32
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, shape, dtype=torch.uint8)
            codes[name] = {f"{name}_blocks": blocks, f"{name}_scales": scales}
            tensors[name] = convert_moe_packed_tensors(blocks, scales).float().contiguous()

    def pack(tensors):
        for name, stored in codes.items():
            del tensors[name]
            tensors.update(stored)

    edit_tensors(plain, unpack)
    edit_tensors(folder, pack)
    (folder / "config.json").write_text(json.dumps(TINY | MXFP4))
    return folder, plain


def test_mxfp4_agrees_with_transformers_in_fp32(packed, platform):
    folder, plain = packed
    assert_agrees_with_transformers(folder, 60, (25,), plain=plain, platform=platform)


@pytest.mark.slow
def test_float_experts_of_odd_sizes_agree_with_transformers(tmp_path, platform):
    folder = save_checkpoint(tmp_path, TINY, **ODD)
    assert_agrees_with_transformers(folder, 150, (1, 130), platform=platform)


def test_swapped_nibbles_are_named(packed, platform, monkeypatch, tmp_path):
    edit = "_PAIRS.to(codes.device)", "_PAIRS.flip(1).to(codes.device)"
    plant(monkeypatch, tmp_path, "zoo_gpt_oss.mxfp4:MXFP4Experts", *edit)
    report = zoo_core.validate(packed[0], None, platform, prompt_len=9, batch=1, layers=1)
    assert (report.first_failure.layer, report.first_failure.stage) == (0, "mlp")


def test_blocks_of_another_type_are_refused_by_name(packed, tmp_path):
    folder, name = shutil.copytree(packed[0], tmp_path / "wrong"), "model.layers.1.mlp.experts"
    blocks = f"{name}.down_proj_blocks"
    edit_tensors(folder, lambda tensors: tensors.update({blocks: tensors[blocks].float()}))
    with pytest.raises(zoo_core.ZooError, match=blocks):
        zoo_core.load(folder)


def test_published_sizes():
    sizes = [model_info(f"gpt-oss-{size}")["parameters"] for size in ("20b", "120b")]
    assert sizes == [20_914_757_184, 116_829_156_672]
