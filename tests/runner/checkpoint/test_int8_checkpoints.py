"""Checkpoints that ModelSlim or compressed-tensors has already quantised."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.bugs import plant
from support.checkpoints import (
    TINY_QWEN3,
    edit_json,
    edit_tensors,
    random_ids,
    save_checkpoint,
    save_published,
)
from support.deepseek import TINY_V4, TINY_V32
from support.int8 import DESCRIPTION, group, quantize

import zoo_core
from zoo_ascend.lowering import compile_fully
from zoo_ascend.platforms import Emu
from zoo_core.plugin.quantization import int8_config
from zoo_runner.execution.build import Build
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import resolve
from zoo_runner.testing.calls import assert_sound, captured_calls

IDS = random_ids(20)
STATIC, DYNAMIC, MIX, FOUR = "W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W4A8_DYNAMIC"
SHORT = {"dtype": "float32", "batch": 1, "prompt_len": 18, "decode_steps": 1}
MIXED = {
    "*.0.*down_proj": "FLOAT",
    "*.0.*_proj": STATIC,
    "*.1.*k_proj": "FLOAT",
    "*.1.*gate_proj": "FLOAT",
    "*.1.*_proj": DYNAMIC,
    "*.2.*_proj": MIX,
}
QWEN3 = TINY_QWEN3 | {"num_hidden_layers": 3, "attention_bias": True}
MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
QWEN3_MOE = TINY_QWEN3 | MOE | {"model_type": "qwen3_moe"}
ODD_EXPERTS = {
    "*.0.*experts.1.up_proj": "FLOAT",
    "*.0.*experts.2.*": FOUR,
    "*.0.*_proj": STATIC,
    "*.1.*experts.*": FOUR,
}
QWEN3_5 = (
    TINY_QWEN3
    | MOE
    | {
        "model_type": "qwen3_5_moe_text",
        "layer_types": ["linear_attention", "full_attention"],
        "shared_expert_intermediate_size": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 16,
    }
)
# ModelSlim's own recipes for these families, and then every matrix there is.
FAMILIES = {
    "qwen3_moe": (QWEN3_MOE, ODD_EXPERTS),
    "qwen3_5": (QWEN3_5, {"*experts*": DYNAMIC, "*layers*": STATIC}),
    "deepseek_v32": (
        TINY_V32 | {"num_hidden_layers": 2},
        {"*indexer*": "FLOAT", "*kv_b*": "FLOAT", "*attn*": STATIC, "*mlp*_proj": DYNAMIC},
    ),
    "deepseek_v4": (
        TINY_V4 | {"num_hidden_layers": 2, "num_hash_layers": 1},
        {"*.experts.*": FOUR, "*.w[123]": DYNAMIC, "*attn.wkv": DYNAMIC, "*.wq_?": DYNAMIC},
    ),
    "all of deepseek_v32": (TINY_V32 | {"num_hidden_layers": 2}, {"*": DYNAMIC}),
    "all of deepseek_v4": (TINY_V4 | {"num_hidden_layers": 2}, {"*": STATIC}),
}


def assert_same(ours, expected):
    """A code on the edge of a rounding can flip, and that moves the later tokens a little."""
    errors = (ours - expected).abs().amax(1)
    assert errors.min() < 1e-4
    assert errors.max() < 0.15


def assert_validates(folder, platform, **options):
    report = zoo_core.validate(folder, platform=platform, **SHORT, **options)
    assert (report.verdict, report.quantization) == ("pass", "w8a8"), report.first_failure
    stages = [c.error for c in report.checks if c.layer is not None and c.metric == "relative L2"]
    assert sorted(stages)[len(stages) // 2 - 1] < 1e-4  # the limit leaves room for flipped codes


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("mixed"), QWEN3)
    return folder, quantize(folder, MIXED, biased=r"norm$|2\.mlp\.")(IDS)


@pytest.fixture
def edited(mixed, tmp_path):
    return shutil.copytree(mixed[0], tmp_path / "copy")


def edit_shards(folder, edit):
    """Also moves them to the one file of ModelSlim's older writer."""
    tensors = {}
    for path in folder.glob("quant_model_weights*"):
        if path.suffix != ".json":
            tensors |= {name: tensor.clone() for name, tensor in load_file(path).items()}
        path.unlink()
    edit(tensors)
    save_file(tensors, folder / "quant_model_weight_w8a8.safetensors")
    (folder / DESCRIPTION).rename(folder / "quant_model_description_w8a8.json")


def test_each_projection_follows_its_own_type(mixed, platform):
    folder, expected = mixed
    assert_same(zoo_core.load(folder, platform=platform, dtype="float32").logits(IDS), expected)
    assert_validates(folder, platform)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"half": True}, {"tool": "compressed-tensors"}], ids=str)
def test_other_ways_to_store_the_same(tmp_path, platform, options):
    save_checkpoint(tmp_path, QWEN3, num_hidden_layers=2)
    expected = quantize(tmp_path, MIXED, **options)(IDS)
    assert_same(zoo_core.load(tmp_path, platform=platform, dtype="float32").logits(IDS), expected)
    assert_validates(tmp_path, platform)


@pytest.mark.slow
def test_the_older_writers_files(edited, mixed):
    def repeat_the_norms(tensors):
        for name in [name for name in tensors if "layernorm" in name]:
            tensors[name.replace("layernorm.", "layernorm.module.")] = tensors[name].clone()
        tensors["model.layers.0.mlp.up_proj.weight_scale"] = torch.ones(160, 1)

    edit_shards(edited, repeat_the_norms)
    assert_same(zoo_core.load(edited, dtype="float32").logits(IDS), mixed[1])


def test_stored_codes_reach_the_kernels_as_they_are(mixed):
    source = resolve(mixed[0])
    network = Network(source.plugin, source.config, Build(), Emu())
    stored = {n: t for path in mixed[0].glob("*.safetensors") for n, t in load_file(path).items()}
    for layer, count in enumerate([6, 5, 7]):
        loaded = network.weights(network.open(mixed[0]), layer).values()
        ours = [t.flatten() for t in loaded if t.dtype == torch.int8]
        theirs = [t for n, t in stored.items() if f".{layer}." in n and t.dtype == torch.int8]
        assert len(theirs) == count
        assert (
            torch.cat(ours)
            .sort()
            .values.equal(torch.cat([t.flatten() for t in theirs]).sort().values)
        )


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_validates(tmp_path, platform, family):
    config, recipe = FAMILIES[family]
    quantize(save_checkpoint(tmp_path, config), recipe)
    assert_validates(tmp_path, platform)


@pytest.mark.slow
def test_deepseek_v4s_mtp_layer_with_the_ends_that_modelslim_gives_it(tmp_path, platform):
    types = {f"mtp.0.{name}.weight": DYNAMIC for name in ("attn.wq_b", "e_proj")}
    config = TINY_V4 | {"num_hidden_layers": 1, "quantization_config": int8_config(types)}
    save_published(tmp_path, config, quantized=False, speculative="mtp")
    ends = {f"mtp.0.{name}.weight": torch.randn(256, 128) for name in ("head", "emb.tok_emb")}
    edit_tensors(tmp_path, lambda tensors: tensors.update(ends))
    assert_validates(tmp_path, platform, speculative="mtp")
    source = resolve(tmp_path)
    network = Network(source.plugin, source.config, Build("float32", "mtp"), Emu())
    assert network.weights(network.open(tmp_path), "draft_head")["weight"].equal(
        ends["mtp.0.head.weight"]
    )


@pytest.mark.slow
def test_a_fused_stage_gives_the_same_as_its_ops(tmp_path, monkeypatch):
    quantize(save_checkpoint(tmp_path, QWEN3_MOE, num_hidden_layers=1), ODD_EXPERTS)
    apart = zoo_core.load(tmp_path, platform="emu").logits(IDS)
    monkeypatch.setattr("zoo_runner.execution.launcher.Observer.fused", True)
    assert zoo_core.load(tmp_path, platform="emu").logits(IDS).equal(apart)


@pytest.mark.slow
def test_experts_stream_one_at_a_time(tmp_path, platform, monkeypatch):
    monkeypatch.setattr("zoo_core.layers.experts._STREAM_ABOVE_BYTES", 0)
    quantize(save_checkpoint(tmp_path, QWEN3_MOE), ODD_EXPERTS)
    assert_validates(tmp_path, platform)


@pytest.mark.slow
@pytest.mark.parametrize(("config", "recipe"), [(QWEN3, MIXED), (QWEN3_MOE, ODD_EXPERTS)])
def test_two_ranks_give_what_one_does(tmp_path, platform, config, recipe):
    quantize(save_checkpoint(tmp_path, config), recipe, biased=r"layernorm$|2\.mlp\.(gate|up)_")
    assert_validates(tmp_path, platform, tensor_parallel_size=2)


@pytest.mark.slow
def test_the_twin_keeps_the_stored_types(edited, monkeypatch, tmp_path):
    edit_json(edited / "config.json", max_position_embeddings=64)
    report = zoo_core.validate(edited, twin="w8a8")
    assert report.verdict == "pass", report.first_failure
    plant(
        monkeypatch, tmp_path, "zoo_core.ops.stored_int8:_static_quant", "/ scale", "/ scale * 1.01"
    )
    assert zoo_core.validate(edited, twin="w8a8", only="0:mlp").first_failure.layer == 0


@pytest.mark.slow
def test_the_added_ops_agree_with_sim_and_survive_lowering(tmp_path):
    save_checkpoint(tmp_path, QWEN3_MOE, num_hidden_layers=1)
    quantize(tmp_path, ODD_EXPERTS, biased="norm$")
    source = resolve(tmp_path)
    network = Network(source.plugin, source.config, Build(), Emu())
    calls = {
        call.kernel.op.name: call
        for _, call in captured_calls(network, tmp_path, [19, 3])
        if "stored_int8" in call.signature.source or call.kernel.op.sizes.get("bias")
    }
    assert len(calls) == 8
    for call in calls.values():
        assert_sound(call)
        compile_fully(call)


def test_info_gives_the_memory_of_widened_experts(zoo, tmp_path):
    def info():
        return json.loads(zoo("info", tmp_path, "--json")[1])

    save_checkpoint(tmp_path, QWEN3_MOE)
    before = info()
    quantize(tmp_path, {"*experts*": FOUR})
    experts, after = 2 * 6, info()
    saved = experts * (3 * 48 * 96 - 4 * (48 + 48 + 96))  # a byte a weight, less the scales
    assert (after["weight_bytes"], after["quantization"]) == (
        before["weight_bytes"] - saved,
        "w8a8",
    )
    assert after["parameters"] == before["parameters"]


def refusal(folder):
    with pytest.raises(zoo_core.ZooError) as refused:
        zoo_core.load(folder)
    return str(refused.value)


UP = "model.layers.0.mlp.up_proj"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *[
            ({f"{UP}.weight": kind}, kind)
            for kind in ("W4A4_DYNAMIC", "W8A8_MXFP8", "W8A8S", "W8A16")
        ],
        ({"kv_cache_type": "C8"}, "kv_cache_type is 'C8'"),
        ({"fa_quant_type": "FAKQuant"}, "fa_quant_type is 'FAKQuant'"),
        ({f"{UP}.weight": FOUR, "group_size": 64}, "with a group_size"),
        ({"metadata": {"quarot": {"heads_rotation": {}}}}, "online rotation"),
        ({f"{UP}.weight": "FLOAT"}, UP),
        ({f"{UP}.weight": DYNAMIC}, f"lacks the tensor {UP}.weight_scale"),
    ],
)
def test_modelslims_other_schemes_are_refused_by_name(edited, changes, message):
    edit_json(edited / DESCRIPTION, **changes)
    assert message in refusal(edited)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{UP}.quant_bias", None, "lacks"),
        (f"{UP}.deq_scale", torch.ones(159), "has shape [159]"),
        (f"{UP}.weight", torch.ones(160, 96), "needs I8"),
        (f"{UP}.input_scale", torch.zeros(1), "must be positive"),
        (f"{UP}.weight_offset", torch.ones(160, 1), "must be symmetric"),
        ("model.embed_tokens.bias", torch.ones(96), "would not use"),
        ("model.norm.module.weight", torch.ones(96), "they differ"),
    ],
)
def test_a_bad_tensor_is_named(edited, name, tensor, message):
    edit_shards(edited, lambda t: t.pop(name) if tensor is None else t.update({name: tensor}))
    error = refusal(edited)
    assert name.rpartition(".")[0] in error
    assert message in error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "pack-quantized"}, "'pack-quantized'"),
        ({"format": "float-quantized"}, "'float-quantized'"),
        ({"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ({"config_groups": {"a": group() | {"input_activations": None}}}, "'W8A16'"),
        ({"config_groups": {"a": group(strategy="group", group_size=32)}}, "strategy is 'group'"),
        ({"config_groups": {"a": group(symmetric=False)}}, "symmetric is False"),
        ({"config_groups": {"a": group(static=True)}}, "input_scale is missing"),
    ],
)
def test_compressed_tensors_other_schemes_are_refused_by_name(folder, changes, message):
    edit_tensors(folder, lambda tensors: tensors.update({f"{UP}.weight_scale": torch.ones(1)}))
    settings = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    settings |= {"config_groups": {"a": group()}, **changes}
    edit_json(folder / "config.json", quantization_config=settings)
    assert message in refusal(folder)
