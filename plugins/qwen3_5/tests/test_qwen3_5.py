import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

import zoo_core
import zoo_qwen3_5.model  # so that planted bugs reach its imports
from zoo_ascend.platforms import select_platform
from zoo_core.host import progress
from zoo_core.plugin import Chunk, Step
from zoo_core.testing import Conformance
from zoo_qwen3_5.delta_net import DeltaRule
from zoo_qwen3_5.kernels.heads import Heads
from zoo_runner.engine import scheduler
from zoo_runner.engine.sampling import Sampling
from zoo_runner.execution.launcher import BoundKernels
from zoo_runner.testing.naive import assert_ops_agree
from zoo_runner.testing.planting import plant
from zoo_runner.testing.saved import (
    edit_json,
    edit_tensors,
    random_ids,
    save_checkpoint,
    transformers_greedy,
    transformers_logits,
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


class TestConformance(Conformance):
    plugin = "zoo-qwen3-5"
    config = TINY | {"max_position_embeddings": 512}
    compiled = ("qwen3.5-4b",)
    sim_prompts = (130, 2)  # the state is then carried from one chunk to the next


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("qwen3_5"), TINY)


@pytest.fixture(scope="module")
def model(tiny, platform):
    return zoo_core.load(tiny, platform=platform, dtype="float32")


def assert_agrees(model, folder, ids):
    expected = transformers_logits(folder, ids)
    torch.testing.assert_close(model.logits(ids), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_agrees_with_transformers_in_fp32(tmp_path, platform, monkeypatch, geometry):
    save_checkpoint(tmp_path, TINY, **GEOMETRIES[geometry])
    model = zoo_core.load(tmp_path, platform=platform, dtype="float32")
    prompts = [random_ids(length, seed=length) for length in (1, 3, 128, 129, 200)]
    assert_agrees(model, tmp_path, prompts[-1])
    completions = model.generate(prompts, max_tokens=4, ignore_eos=True)
    assert [c.token_ids for c in completions] == transformers_greedy(tmp_path, prompts, 4)
    for step_tokens in (3, 1):
        monkeypatch.setattr(scheduler, "STEP_TOKENS", step_tokens)
        assert_agrees(model, tmp_path, random_ids(14))


def test_experts_and_biases_agree_with_transformers(tmp_path, platform):
    save_checkpoint(tmp_path, TINY | EXPERTS, attention_bias=True)
    model = zoo_core.load(tmp_path, platform=platform, dtype="float32")
    assert_agrees(model, tmp_path, random_ids(20))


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
def test_a_long_prompt_does_not_drift(tiny, model):
    assert_agrees(model, tiny, random_ids(2049))


@pytest.mark.parametrize(("alike", "log_decay"), [(0, -0.1), (1, 0.0), (0, -40.0)])
def test_the_delta_rule_against_its_definition(platform, alike, log_decay):
    """Also where all keys are the same and nothing decays, and where everything does at once."""
    heads, lengths = Heads(1, 2, 24, 8), [260, 1]
    rule = DeltaRule(heads)
    launch = BoundKernels(rule.kernels(), select_platform(platform))
    qkv, states = torch.randn(261, heads.width), torch.randn(2, 2, 24, 8)
    qkv[:, 24:48] += alike * 1000
    decays, betas = torch.rand(261, 2) * log_decay, torch.rand(261, 2).clamp(min=alike)
    expected, wanted = states.double(), []
    for row, slot in enumerate([0] * 260 + [1]):
        q, k, v = qkv[row].double().split([24, 24, 16])
        q, k, state = q / q.norm(), k / k.norm(), expected[slot]
        state *= decays[row].exp()[:, None, None]
        state += k[:, None] * ((v.view(2, 8) - k @ state) * betas[row, :, None])[:, None]
        wanted.append((q @ state).flatten() / 24**0.5)
    chunks = [Chunk([0] * length, 9, [], slot) for slot, length in enumerate(lengths)]
    inputs = [launch.place(t) for t in (qkv, decays, betas, states.view(-1, 8))]
    step = Step(chunks, launch.platform.device)
    mixed = rule.bind(launch, {}, {"states": inputs[3]}, step)(*inputs[:3])
    torch.testing.assert_close(mixed.cpu(), torch.stack(wanted).float(), atol=1e-4, rtol=0)
    torch.testing.assert_close(inputs[3].cpu(), expected.view(-1, 8).float(), atol=1e-4, rtol=0)


def test_the_multimodal_layout_gives_the_same_logits(tiny, model, tmp_path, platform):
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 96}
    text = json.loads((tiny / "config.json").read_text())
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config)
    for name, tensor in load_file(tiny / "model.safetensors").items():
        whole.state_dict()[name.replace("model.", "model.language_model.")].copy_(tensor)
    whole.save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(96, 192)}))
    edit_json(tmp_path / "config.json", image_token_id=250)
    multimodal, ids = zoo_core.load(tmp_path, platform=platform, dtype="float32"), [5, 6, 7]
    assert torch.equal(multimodal.logits(ids), model.logits(ids))
    with pytest.raises(zoo_core.ZooError, match="token 250 stands for an image"):
        multimodal.generate([[5, 250]])
    said = []
    with progress.listening(lambda text, _: said.append(text)):
        report = zoo_core.validate(tmp_path, None, platform, prompt_len=9, batch=1, layers=1)
    assert report.verdict == "pass", report.first_failure
    assert "Skipping model.visual.*" in " ".join(said)
    assert "Skipping mtp.*" in " ".join(said)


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


def test_a_slot_starts_clean_after_a_finished_cancelled_or_preempted_request(tiny, platform):
    engine = zoo_core.load(tiny, platform=platform, dtype="float32")._engine
    engine.reserve(pages=3, requests=2)
    shared, sampling = random_ids(130), Sampling(max_tokens=5, ignore_eos=True)
    prompts = [random_ids(9), shared[:126], shared[:127], shared, [*shared, 7]]
    cancelled, *requests = (engine.request(prompt, sampling) for prompt in prompts)
    for request in (cancelled, *requests):
        engine.scheduler.add(request)
    engine.step()
    engine.scheduler.remove(cancelled)
    while engine.scheduler.busy:
        engine.step()
    assert engine.scheduler.preemptions > 0
    assert [r.new_tokens for r in requests] == transformers_greedy(tiny, prompts[1:], 5)


BUGS = {
    "the state is dropped between chunks": (
        f"{PLUGIN}.kernels.chunked:delta_scan",
        "state[:] = after",
        "state[:] = after * 0.0",
        220,  # the first token of the second tile of a chunk that starts at 92
    ),
    "the convolution's history is lost": (
        f"{PLUGIN}.convolution:ShortConvolution",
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
        "step.clear_new_sequences(states, heads.state_rows)",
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
