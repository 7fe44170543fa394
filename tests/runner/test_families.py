"""What needs the runner's private parts to check in a family. The rest is in its own tests."""

import json

import pytest
import torch
from safetensors.torch import load_file
from support.checkpoints import (
    TINY_QWEN3_5,
    edit_json,
    edit_tensors,
    random_ids,
    save_checkpoint,
    transformers_greedy,
)
from support.deepseek import TINY_V32
from transformers import AutoConfig, AutoModelForImageTextToText

import zoo_core
from zoo_ascend.platforms import Emu, select_platform
from zoo_core.host import progress
from zoo_core.plugin import Chunk, Step
from zoo_core.testing import assert_agrees_with_transformers
from zoo_qwen3_5.delta_net import DeltaRule
from zoo_qwen3_5.kernels.heads import Heads
from zoo_runner.engine import scheduler
from zoo_runner.engine.sampling import Sampling
from zoo_runner.execution.build import Build
from zoo_runner.execution.launcher import BoundKernels
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import resolve
from zoo_runner.testing.calls import captured_calls


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("qwen3_5"), TINY_QWEN3_5)


@pytest.mark.parametrize("taps", [4, *(pytest.param(n, marks=pytest.mark.slow) for n in (2, 5))])
def test_a_prefill_in_steps_shorter_than_the_convolution(tmp_path, platform, monkeypatch, taps):
    save_checkpoint(tmp_path, TINY_QWEN3_5, linear_conv_kernel_dim=taps)
    for step_tokens in (3, 1):
        monkeypatch.setattr(scheduler, "STEP_TOKENS", step_tokens)
        assert_agrees_with_transformers(tmp_path, 14, platform=platform)


@pytest.mark.parametrize(("alike", "log_decay"), [(0, -0.1), (1, 0.0), (0, -40.0), (0, -1000.0)])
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


def test_the_multimodal_layout_gives_the_same_logits(tiny, tmp_path, platform):
    model = zoo_core.load(tiny, platform=platform, dtype="float32")
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": 96}
    text = json.loads((tiny / "config.json").read_text())
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    whole = AutoModelForImageTextToText.from_config(config)
    for name, tensor in load_file(tiny / "model.safetensors").items():
        whole.state_dict()[name.replace("model.", "model.language_model.")].copy_(tensor)
    whole.save_pretrained(tmp_path)
    edit_tensors(
        tmp_path, lambda tensors: tensors.update({"mtp.other.weight": torch.ones(96, 192)})
    )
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


@torch.inference_mode()
def test_sparse_attention_reads_only_the_selected_positions(tmp_path):
    folder = save_checkpoint(tmp_path, TINY_V32, num_hidden_layers=1)
    source = resolve(folder)
    calls = captured_calls(
        Network(source.plugin, source.config, Build("float32"), Emu()), folder, [100]
    )
    call = next(call for name, call in calls if name == "sparse_attention")
    _, cache, _, _, selected, out = call.tensors
    Emu().run(call)
    expected, unselected = out.clone(), torch.ones(len(cache), dtype=torch.bool)
    unselected[selected[0]] = False
    cache[unselected] = torch.nan
    Emu().run(call)
    assert unselected[:101].sum() == 101 - 16
    assert torch.equal(out, expected)
