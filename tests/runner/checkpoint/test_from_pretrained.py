"""If transformers loads a checkpoint of a type that zoo serves, zoo gives the same logits."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoints import (
    TINY_QWEN3,
    edit_json,
    edit_tensors,
    quantize_fp8,
    random_ids,
    save_checkpoint,
    transformers_logits,
)
from support.deepseek import TINY_V4, TINY_V32
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import zoo_core
from zoo_core.plugin import GroupedQueryConfig, Spec
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import dry_network
from zoo_runner.execution.source import resolve

IDS = random_ids(12)
LLAMA = TINY_QWEN3 | {"model_type": "llama", "num_hidden_layers": 1}
MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
QWEN3_MOE = TINY_QWEN3 | MOE | {"model_type": "qwen3_moe", "num_hidden_layers": 1}
V4 = TINY_V4 | {"num_hidden_layers": 2, "num_hash_layers": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def assert_as_transformers(folder, expected=None):
    """Both our loader and the reference's."""
    expected = transformers_logits(folder, IDS) if expected is None else expected
    logits = zoo_core.load(folder, dtype="float32").logits(IDS)
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
    report = zoo_core.validate(folder, dtype="float32", batch=1, prompt_len=12, decode_steps=0)
    assert report.verdict == "pass", report.first_failure


def rename(folder, new_name):
    def edit(tensors):
        for name in list(tensors):
            tensors[new_name(name)] = tensors.pop(name)

    edit_tensors(folder, edit)


def parsed(folder):
    return dry_network(resolve(folder), Build()).config


def test_names_without_the_base_models_prefix(folder):
    rename(folder, lambda name: name.removeprefix("model."))
    assert_as_transformers(folder)


def test_a_tied_table_that_is_stored_as_the_head(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, lambda tensors: tensors.pop("model.embed_tokens.weight"))
    assert_as_transformers(folder)


@pytest.mark.slow
def test_weights_in_the_file_that_the_config_names(folder):
    (folder / "model.safetensors").rename(folder / "mine.safetensors")
    edit_json(folder / "config.json", transformers_weights="mine.safetensors")
    assert_as_transformers(folder)


def test_tensors_of_other_modules_are_skipped_aloud(folder):
    more = {"v_head.summary.weight": torch.ones(1, 96), "model.rotary_emb.inv_freq": torch.ones(16)}
    edit_tensors(folder, lambda tensors: tensors.update(more))
    edit_json(folder / "config.json", num_hidden_layers=1, drop=["layer_types"])
    with pytest.warns(UserWarning, match=r"Skipping the tensors model\.layers\.1\..* and 9 more"):
        assert_as_transformers(folder)


@pytest.mark.parametrize(
    "config",
    [
        QWEN3_MOE,
        pytest.param(
            TINY_V32 | {"num_hidden_layers": 2, "attention_bias": True}, marks=pytest.mark.slow
        ),
        pytest.param(V4 | {"tie_word_embeddings": True}, marks=pytest.mark.slow),
    ],
    ids=["qwen3_moe", "deepseek_v32", "deepseek_v4, tied"],
)
def test_fused_experts_under_the_modules_own_names(tmp_path, config):
    model = AutoModelForCausalLM.from_pretrained(save_checkpoint(tmp_path / "apart", config))
    model.save_pretrained(folder := tmp_path / "fused", save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in load_file(folder / "model.safetensors"))
    assert_as_transformers(folder)
    edit_json(folder / "config.json", num_experts=4, n_routed_experts=4, n_group=2)
    with pytest.raises(zoo_core.ZooError, match=r"but config\.json makes it \[4, "):
        zoo_core.load(folder)


@pytest.mark.slow
def test_fused_experts_in_fp8(tmp_path):
    folder = save_checkpoint(tmp_path / "fp8", QWEN3_MOE)
    expected = transformers_logits(quantize_fp8(folder, block=(16, 32)), IDS)

    def fuse(tensors):
        experts = "model.layers.0.mlp.experts"
        for fused, parts in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
            for suffix in ("", "_scale_inv"):
                names = [f"{experts}.{n}.{p}_proj.weight{suffix}" for n in range(6) for p in parts]
                rows = torch.cat([tensors.pop(name) for name in names])
                tensors[f"{experts}.{fused}_proj{suffix}"] = rows.unflatten(0, (6, -1))

    edit_tensors(folder, fuse)
    assert_as_transformers(folder, expected)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"dspark_block_size": 5}, {}], ids=["declared", "undeclared"])
def test_deepseek_v4_with_a_drafter_that_is_not_mtp(zoo, tmp_path, keys):
    def add_drafter(tensors):
        block = {n[14:]: t for n, t in tensors.items() if n.startswith("model.layers.0.")}
        block[".main_norm.weight"] = torch.ones(128)
        tensors.update({f"mtp.{n}{leaf}": t.clone() for n in range(3) for leaf, t in block.items()})

    save_checkpoint(tmp_path, V4, num_hidden_layers=1, **keys)
    edit_tensors(tmp_path, add_drafter)
    assert_as_transformers(tmp_path)
    short = ("--validate", "--prompt-len", 12, "--batch", 1, "--dtype", "float32")
    assert "Skipping mtp.*" in zoo("run", tmp_path, *short, "--decode-steps", 0)[2]
    status, _, err = zoo("run", tmp_path, *short, "--speculative", "mtp")
    assert status == 2
    assert "--speculative mtp needs" in err


SLIDING = {"use_sliding_window": True, "sliding_window": 5}
BY_TYPE = {
    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
CONFIGS = {
    "biases and GELU": LLAMA | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "dynamic NTK": LLAMA | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    "a window on no layer": TINY_QWEN3 | SLIDING,
    "a window on some layers": TINY_QWEN3 | SLIDING | {"max_window_layers": 1},
    "a window with experts": QWEN3_MOE | SLIDING,
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow) if name != "biases and GELU" else name
        for name in CONFIGS
    ],
)
def test_configs(tmp_path, name):
    assert_as_transformers(save_checkpoint(tmp_path, CONFIGS[name]))


@pytest.mark.slow
@pytest.mark.parametrize("config", [LLAMA, QWEN3_MOE], ids=["llama", "qwen3_moe"])
def test_rope_for_each_type_of_layer_where_transformers_ignores_it(tmp_path, config):
    edit_json(save_checkpoint(tmp_path, config) / "config.json", rope_parameters=BY_TYPE)
    with pytest.warns(UserWarning, match="RoPE settings for full_attention"):
        assert_as_transformers(tmp_path)


def test_rope_for_each_type_of_layer_that_the_model_has(folder):
    """transformers' Qwen3 cannot read this spelling, so it is given the usual one."""
    edit_json(folder / "config.json", rope_parameters=BY_TYPE["full_attention"])
    expected = transformers_logits(folder, IDS)
    edit_json(folder / "config.json", rope_parameters=BY_TYPE)
    logits = zoo_core.load(folder, dtype="float32").logits(IDS)
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "model_type",
    [
        "llama",
        "qwen3",
        "qwen3_moe",
        "qwen3_5_text",
        "qwen3_5_moe_text",
        "deepseek_v32",
        "deepseek_v4",
    ],
)
def test_keys_that_are_left_out_get_transformers_defaults(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    theirs = AutoConfig.for_model(model_type)
    theirs.save_pretrained(tmp_path / "whole")
    bare, whole = (dry_network(resolve(f), Build()) for f in (tmp_path, tmp_path / "whole"))
    assert bare.layout == whole.layout
    assert bare.launch.kernels.keys() == whole.launch.kernels.keys()
    for key, value in bare.config:
        if isinstance(value, int | float) and isinstance(vars(theirs).get(key), int | float):
            assert value == getattr(theirs, key), key


LONG = {"short_factor": [1 + n / 8 for n in range(16)], "long_factor": [4.0] * 16}


@pytest.mark.parametrize(
    ("rope", "outer", "limit"),
    [
        ({"rope_type": "linear", "factor": 4.0}, {}, 4096),
        ({"type": "dynamic", "factor": 4.0}, {}, 1024),
        (YARN | {"truncate": False, "beta_fast": None}, {}, 1024),
        (YARN | {"factor": None}, {}, 1024),
        (YARN, {"original_max_position_embeddings": 512}, 2048),
        ({"rope_type": "longrope", "original_max_position_embeddings": 256, **LONG}, {}, 256),
        ({"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2.0}, {}, 1024),
    ],
)
def test_rope_frequencies_and_the_context_limit(rope, outer, limit):
    config = LLAMA | outer | {"rope_scaling": rope}
    ours = Spec(config, torch.float32).parse(GroupedQueryConfig)
    theirs = AutoConfig.for_model(**json.loads(json.dumps(config)))
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[theirs.rope_parameters["rope_type"]](theirs)
    torch.testing.assert_close(ours.rope.frequencies(), frequencies, atol=0, rtol=1e-5)
    assert (ours.rope.magnitude, ours.context_limit) == (pytest.approx(magnitude), limit)


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_rope_beside_text_config_is_refused(tmp_path, key):
    text = {**resolve("qwen3.5-0.8b").config}
    config = {"model_type": "qwen3_5", "text_config": text, key: YARN}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(zoo_core.ZooError, match=f"{key} is beside.*text_config.rope_parameters"):
        parsed(tmp_path)


@pytest.mark.slow
def test_both_spellings_of_rope_at_once_get_a_warning(folder):
    edit_json(folder / "config.json", rope_scaling=YARN)
    with pytest.warns(UserWarning, match="both rope_scaling and rope_parameters"):
        assert_as_transformers(folder)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (V4 | {"sliding_window": 2**22}, "sliding_window is 4194304"),
        (V4 | {"index_topk": 2**22}, "index_topk is 4194304"),
        (TINY_V32 | {"index_topk": 2**22}, "index_topk is 4194304"),
        (LLAMA | {"rope_scaling": YARN | {"factor": 1e308}}, r"factor is 1e\+308"),
        (QWEN3_MOE | {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
    ],
)
def test_a_value_that_cannot_run_is_named(tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(zoo_core.ZooError, match=message):
        parsed(tmp_path)


@pytest.fixture
def fetched(folder, tmp_path, monkeypatch):
    """Make `folder` the hub's a/b. Returns the weights' files that have been downloaded."""
    snapshot, names = tmp_path / "commit", []

    def download(_, name, revision):
        names.extend([name] * name.endswith(".safetensors"))
        snapshot.mkdir(exist_ok=True)
        return shutil.copy(folder / name, snapshot)

    def small_files(_, allow_patterns, **options):
        for path in (path for pattern in allow_patterns for path in folder.glob(pattern)):
            shutil.copy(path, snapshot)
        return snapshot

    def header(_, name, revision):
        return SimpleNamespace(tensors=load_file(folder / name))

    for name, stand_in in {
        "hf_hub_download": download,
        "snapshot_download": small_files,
        "parse_safetensors_file_metadata": header,
        "list_repo_files": lambda *_, revision: [path.name for path in folder.iterdir()],
        "get_hf_file_metadata": lambda _: SimpleNamespace(size=1),
    }.items():
        monkeypatch.setattr(f"huggingface_hub.{name}", stand_in)
    return names


@pytest.mark.parametrize("indexed", [False, True])
def test_a_refusal_comes_before_the_weights_are_downloaded(folder, fetched, indexed):
    good, stray = (
        load_file(folder / "model.safetensors"),
        "model.layers.0.mlp.up_proj.lora_A.weight",
    )
    good = {name: tensor.clone() for name, tensor in good.items()}
    file = "a.safetensors" if indexed else "model.safetensors"

    def publish(tensors):
        (folder / "model.safetensors").unlink(missing_ok=True)
        save_file(tensors, folder / file)
        if indexed:
            index = {"weight_map": dict.fromkeys(tensors, file)}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    publish(good | {stray: torch.ones(2)})
    with pytest.raises(zoo_core.ZooError, match=f"a/b has the tensor {stray}"):
        zoo_core.load("a/b")
    assert not fetched
    publish(good)
    zoo_core.load("a/b")
    assert fetched == [file]


def test_modelslims_types_are_refused_before_the_weights_are_downloaded(folder, fetched):
    description = {"model.layers.0.mlp.up_proj.weight": "W4A4_DYNAMIC"}
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    with pytest.raises(zoo_core.ZooError, match="W4A4_DYNAMIC"):
        zoo_core.load("a/b")
    assert not fetched
