"""A checkpoint loads right and stays so, or it is refused by the tensor's name."""

import json
import os
import shutil

import pytest
import safetensors
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import (
    TINY_QWEN3_MOE,
    edit_json,
    edit_tensors,
    quantize_fp8,
    random_ids,
    save_checkpoint,
)
from support.deepseek import TINY_V4
from support.int8 import DESCRIPTION, group, quantize

import zoo_core
from zoo_ascend.platforms import Emu
from zoo_core.reference import StoredTensors
from zoo_runner.checkpoint.shards import Shards
from zoo_runner.execution.build import Build
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import resolve

IDS = random_ids(5)
UP, DOWN = "model.layers.1.mlp.up_proj", "model.layers.1.mlp.down_proj"
MIXED = {"*up_proj": "W8A8", "*down_proj": "W8A8_DYNAMIC"}


def opened(folder):
    source = resolve(folder)
    return Network(source.plugin, source.config, Build(), Emu()).open(folder)


def refusal(folder, step=opened):
    with pytest.raises(zoo_core.ZooError) as refused:
        step(folder)
    return str(refused.value)


def edit_settings(folder, **changes):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=settings | changes)


@pytest.fixture(scope="module")
def quantized(tiny, tmp_path_factory):
    folders = {}
    for tool in ("modelslim", "compressed-tensors"):
        folders[tool] = shutil.copytree(tiny, tmp_path_factory.mktemp("int8") / tool)
        quantize(folders[tool], MIXED, tool=tool)
    return folders


@pytest.fixture
def modelslim(quantized, tmp_path):
    return shutil.copytree(quantized["modelslim"], tmp_path / "modelslim")


@pytest.fixture
def compressed(quantized, tmp_path):
    return shutil.copytree(quantized["compressed-tensors"], tmp_path / "compressed")


def edit_files(folder, edit):
    for path in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        edit(tensors)
        save_file(tensors, path)


@pytest.mark.parametrize("shape", [(-1,), pytest.param((-1, 1), marks=pytest.mark.slow)])
def test_deepseek_v4_as_canns_converter_writes_it(tmp_path, platform, shape):
    def rename(tensors):
        for name in [name for name in tensors if name.endswith(".weight_scale")]:
            tensors[name.replace("weight_scale", "scale")] = tensors.pop(name).view(shape)

    save_checkpoint(tmp_path, TINY_V4 | {"num_hidden_layers": 1}, expert_dtype="fp4")
    recipe = dict.fromkeys(["*.w[123]", "*.wq_b", "*.wo_b"], "W8A8_DYNAMIC")
    quantize(tmp_path, recipe, tool="compressed-tensors")
    expected = zoo_core.load(tmp_path, platform=platform, dtype="float32").logits(IDS)
    edit_tensors(tmp_path, rename)
    edit_settings(tmp_path, kv_cache_scheme=None, li_cache_scheme={"type": "int", "num_bits": 8})
    assert zoo_core.load(tmp_path, platform=platform, dtype="float32").logits(IDS).equal(expected)
    options = {"dtype": "float32", "batch": 1, "prompt_len": 5, "decode_steps": 0}
    report = zoo_core.validate(tmp_path, platform=platform, **options)
    assert (report.verdict, report.quantization) == ("pass", "w8a8"), report.first_failure
    edit_settings(tmp_path, config_groups={"a": group(), "b": group(num_bits=4)})
    assert "config_groups.b.weights.num_bits" in refusal(tmp_path, resolve)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("tool", "name"),
    [
        *[("modelslim", f"{UP}.{s}") for s in ("deq_scale", "input_offset", "input_scale")],
        *[("modelslim", name) for name in (f"{UP}.quant_bias", f"{DOWN}.weight_scale")],
        *[("compressed", f"{UP}.{s}") for s in ("weight_scale", "input_zero_point")],
    ],
)
def test_a_scale_or_an_offset_that_is_not_finite_is_named(request, tool, name, value):
    def spoil(tensors):
        if name in tensors:
            tensors[name] = tensors[name].float()
            tensors[name][-1] = value

    edit_files(folder := request.getfixturevalue(tool), spoil)
    assert f"tensor {name} holds {value}" in refusal(folder)


def test_an_fp8_scale_that_is_not_finite_is_named(folder):
    quantize_fp8(folder)
    edit_tensors(folder, lambda tensors: tensors[f"{UP}.weight_scale_inv"].fill_(torch.nan))
    assert f"tensor {UP}.weight_scale_inv holds nan" in refusal(folder, zoo_core.load)


@pytest.mark.parametrize(
    ("targets", "dropped"),
    [
        (["Linear"], ["input_zero_point"]),
        (["Linear"], ["input_scale"]),
        (["re:.*up_proj$"], ["input_scale", "input_zero_point"]),
        ([UP.replace("1", "0"), UP], ["input_scale", "input_zero_point"]),
    ],
)
def test_what_a_static_group_needs_is_missed_from_the_index(compressed, targets, dropped):
    edit_settings(compressed, config_groups={"a": group(), "b": group(True) | {"targets": targets}})
    opened(compressed)
    edit_tensors(compressed, lambda tensors: [tensors.pop(f"{UP}.{suffix}") for suffix in dropped])
    assert f"{UP}.{dropped[0]} is missing" in refusal(compressed, resolve)


def test_a_symmetric_group_needs_no_zero_point(compressed):
    static = group(True) | {"targets": ["re:.*up_proj"]}
    static["input_activations"]["symmetric"] = True
    edit_settings(compressed, config_groups={"a": group(), "b": static})
    edit_tensors(compressed, lambda tensors: tensors.pop(f"{UP}.input_zero_point"))
    assert opened(compressed).codes([f"{UP}.weight"]).input_offsets.tolist() == [0]


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ({"a": group(group_size="128")}, "a.weights.group_size is '128', but it should be"),
        ({"a": group(symmetric="false")}, "a.weights.symmetric is 'false', but it should be"),
        ({"a": group() | {"weights": []}}, "a.weights is [], but it should be"),
        ({"a": group() | {"targets": "Linear"}}, "a.targets is 'Linear', but it should be"),
        ({"a": group() | {"targets": ["re:*"]}}, "the target re:* is bad"),
        ([group()], "config_groups is [{"),
    ],
)
def test_a_setting_of_the_wrong_type_is_named(compressed, groups, message):
    edit_settings(compressed, config_groups=groups)
    assert message in refusal(compressed, resolve)


def test_modelslims_group_size_counts_only_for_4_bit_codes(modelslim):
    edit_json(modelslim / DESCRIPTION, group_size="128")
    opened(modelslim)
    edit_json(modelslim / DESCRIPTION, **{f"{DOWN}.weight": "W4A8_DYNAMIC"})
    assert "with a group_size of '128'" in refusal(modelslim, resolve)


def test_an_int8_checkpoint_with_no_description_says_so(modelslim, compressed):
    (modelslim / DESCRIPTION).unlink()
    (modelslim / "._quant_model_weights.safetensors").touch()  # as macOS leaves
    assert f"but no {DESCRIPTION}" in refusal(modelslim)
    edit_json(compressed / "config.json", drop=["quantization_config"])
    assert "compressed-tensors' quantization_config" in refusal(compressed)


def test_an_int8_weight_with_no_scale_says_so(compressed):
    edit_tensors(compressed, lambda tensors: tensors.pop(f"{DOWN}.weight_scale"))
    assert f"{DOWN}.weight is I8, but has no INT8 type. Its weight_scale" in refusal(compressed)


@pytest.mark.parametrize("which", ["folder", "compressed"])
def test_a_loaded_model_outlasts_its_files(request, platform, which):
    folder = request.getfixturevalue(which)
    model = zoo_core.load(folder, platform=platform, dtype="float32")
    before = model.logits(IDS)
    with (path := folder / "model.safetensors").open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert model.logits(IDS).equal(before)
    for path in folder.iterdir():
        os.truncate(path, 0)
    assert len(model.generate([IDS], max_tokens=2, ignore_eos=True)[0].token_ids) == 2


def test_a_file_that_changes_during_a_load_is_named(folder):
    checkpoint = opened(folder)
    os.truncate(folder / "model.safetensors", 100)
    with pytest.raises(zoo_core.ZooError, match=r"model\.safetensors changed"):
        checkpoint.read(f"{UP}.weight", torch.float32)


@pytest.mark.parametrize(("most_bytes", "opens"), [(2**26, [2]), (2**16, range(3, 30))])
def test_a_header_is_not_parsed_for_each_tensor(tmp_path, monkeypatch, most_bytes, opens):
    expected = load_file(save_checkpoint(tmp_path, TINY_QWEN3_MOE) / "model.safetensors")
    for module, reader in [
        ("zoo_runner.checkpoint.shards", lambda: Shards(tmp_path).mapped),
        ("zoo_core.reference.stored", lambda: StoredTensors(tmp_path).stored),
    ]:
        calls = []

        def counted(*arguments, calls=calls):
            calls.append(arguments)
            return safetensors.safe_open(*arguments)

        monkeypatch.setattr(f"{module}.safe_open", counted)
        monkeypatch.setattr(f"{module}._LEAST_MAPPED_BYTES", most_bytes)
        monkeypatch.setattr(f"{module}._MAPPED_BYTES_PER_NAME", 0)
        read = reader()
        tensors = {name: read(name) for name in expected}
        assert all(tensors[name].equal(expected[name]) for name in expected)
        assert len(calls) in opens
