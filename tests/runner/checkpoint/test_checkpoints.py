import json
import shutil

import pytest
import torch
from support.checkpoints import (
    edit_json,
    edit_tensors,
    random_ids,
    save_checkpoint,
    transformers_logits,
)

import zoo_core
from zoo_core.plugin.layout import matrix, scale
from zoo_runner.checkpoint.reader import SafetensorsCheckpoint
from zoo_runner.checkpoint.synthetic import write_synthetic

IDS = random_ids(12)
INDEX = "model.safetensors.index.json"
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}


def assert_loads_as(path, expected):
    """Both our loader and the reference's."""
    logits = zoo_core.load(path, dtype="float32").logits(IDS)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    report = zoo_core.validate(path, dtype="float32", batch=1, prompt_len=4, decode_steps=0)
    assert report.verdict == "pass"


@pytest.fixture(scope="module")
def expected(tiny):
    return transformers_logits(tiny, IDS)


@pytest.fixture
def sharded(tmp_path):
    return save_checkpoint(tmp_path / "sharded", shard="300KB")


@pytest.mark.parametrize("stored", [None, "model.embed_tokens.weight", "lm_head.weight"])
def test_a_tied_model_gets_transformers_head(folder, stored):
    def store(tensors):
        head = tensors[stored].clone() if stored else None
        del tensors["lm_head.weight"]
        tensors |= {"lm_head.weight": head} if stored else {}

    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, store)
    assert_loads_as(folder, transformers_logits(folder, IDS))


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 5000, "rope_scaling": {"type": "yarn", **YARN}, "torch_dtype": "float32"},
        {"rope_theta": 5000, "rope_scaling": {"rope_type": "yarn", **YARN}},
    ],
)
def test_every_spelling_of_rope_gives_the_same_logits(folder, expected, spelling):
    rope = {"rope_type": "yarn", "rope_theta": 5000, **YARN}
    edit_json(folder / "config.json", rope_parameters=rope)
    stretched = transformers_logits(folder, IDS)
    assert not torch.allclose(stretched, expected, atol=0.01)
    edit_json(folder / "config.json", drop=["rope_parameters", "dtype"], **spelling)
    assert_loads_as(folder, stretched)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_shards_of_16_bit_tensors(tmp_path, dtype):
    save_checkpoint(tmp_path, dtype=dtype, shard="150KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_loads_as(tmp_path, transformers_logits(tmp_path, IDS))


def test_a_snapshot_of_links_given_by_its_config(tiny, tmp_path, expected):
    snapshot = tmp_path / "模型 [v2] $(x)"
    snapshot.mkdir()
    for file in tiny.iterdir():
        (snapshot / file.name).symlink_to(file)
    for stray in ("notes.txt", "._model.safetensors", "optimizer.safetensors", "old.bin"):
        (snapshot / stray).write_text("not weights")
    assert_loads_as(snapshot / "config.json", expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows(sharded, expected, encoding):
    for path in sharded.glob("*.json"):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert_loads_as(sharded, expected)


def refusal(zoo, folder):
    status, out, err = zoo("run", folder, "--validate")
    assert (status, out) == (2, "")
    assert "Traceback" not in err
    assert "ZOO_DEBUG" not in err
    return err


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard: shard.unlink(), "is missing"),
        (lambda shard: shard.write_bytes(shard.read_bytes()[:-9]), "is cut short"),
        (lambda shard: shard.write_bytes(b""), "is cut short"),
        (lambda shard: shard.write_text("version https://git-lfs.github.com/spec/v1"), "is only a"),
    ],
)
def test_a_bad_shard_is_named(zoo, sharded, damage, message):
    shard = max(sharded.glob("*.safetensors"))
    damage(shard)
    assert f"{shard.name} {message}" in refusal(zoo, sharded)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.layers.1.mlp.up_proj.weight", None, "lacks"),
        ("lm_head.weight", None, "lacks"),
        ("model.norm.weight", torch.ones(95), "has shape [95], but config.json makes it [96]"),
        ("model.norm.weight", torch.ones(96).int(), "is I32"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(128), "would not use"),
    ],
)
def test_a_bad_tensor_is_named(zoo, folder, name, tensor, message):
    edit_tensors(folder, lambda t: t.pop(name) if tensor is None else t.update({name: tensor}))
    error = refusal(zoo, folder)
    assert name in error
    assert message in error


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_key_value_heads": 3}, "num_attention_heads (4) is not divisible by"),
        ({"model_type": "gpt9"}, "model_type 'gpt9'"),
        ({"model_type": "gpt9", "auto_map": {"AutoModel": "x.Y"}}, "auto_map names is never run"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "rope_type is 'spiral'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method"),
        ({"hidden_size": "96"}, "hidden_size is '96'"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"hidden_act": "mish"}, "hidden_act is 'mish'"),
        ({"layer_types": ["sliding_attention"] * 2}, "needs use_sliding_window"),
    ],
)
def test_a_bad_config_value_is_named(zoo, folder, changes, message):
    edit_json(folder / "config.json", **changes)
    assert message in refusal(zoo, folder)


def test_a_config_that_is_not_json(zoo, folder):
    (folder / "config.json").write_text('{"model_type": "qwen3",}')
    assert "config.json is not valid JSON" in refusal(zoo, folder)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "model.gguf"])
def test_other_formats_are_never_opened(zoo, folder, name):
    (folder / "model.safetensors").rename(folder / name)
    assert f"never opens {name}" in refusal(zoo, folder)


def test_an_index_is_not_followed_outside_its_folder(zoo, tiny, sharded):
    shutil.copy(tiny / "model.safetensors", sharded.parent)
    names = json.loads((sharded / INDEX).read_text())["weight_map"]
    edit_json(sharded / INDEX, weight_map=dict.fromkeys(names, "../model.safetensors"))
    assert "outside the checkpoint's folder" in refusal(zoo, sharded)


def test_remote_code_is_never_run(folder, expected):
    (folder / "mine.py").write_text("raise SystemExit('remote code ran')")
    auto_map = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    edit_json(folder / "config.json", auto_map=auto_map)
    assert_loads_as(folder, expected)


def test_synthetic_weights_are_seeded_and_scaled(tmp_path):
    layout = {"a": matrix(300, 400), "b": matrix(300, 400), "norm": scale(5000)}

    def drawn(seed):
        write_synthetic(tmp_path, {}, layout, seed)
        checkpoint = SafetensorsCheckpoint(tmp_path, layout)
        return [checkpoint.read(name, torch.float32) for name in layout]

    a, b, norm = drawn(1)
    assert torch.equal(a, drawn(1)[0])
    assert not torch.equal(a, drawn(2)[0])
    assert not torch.equal(a, b)
    assert (a.std(), norm.mean(), norm.std()) == pytest.approx((0.05, 1, 0.3), rel=0.03)


def test_a_tie_declared_only_in_text_config(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    expected = transformers_logits(folder, IDS)
    nested = {"tie_word_embeddings": True}
    edit_json(folder / "config.json", drop=["tie_word_embeddings"], text_config=nested)
    assert_loads_as(folder, expected)
