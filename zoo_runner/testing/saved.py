"""Small checkpoints that transformers writes and reads by itself, to check a plugin against."""

import itertools
import json
import re
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from zoo_runner.api import load

_PROJECTIONS = re.compile(r"\.(\w*(?<!weights)_proj\w*|w[qko]\w*|w[123])\.weight$")


def save_checkpoint(
    folder: Path,
    config: Mapping[str, Any],
    *,
    dtype: torch.dtype = torch.float32,
    shard: str = "1GB",
    **changes: Any,
) -> Path:
    """Have transformers save a model whose every tensor is random. Returns `folder`."""
    torch.manual_seed(0)
    settings = json.loads(json.dumps({**config, **changes}))  # transformers edits nested dicts
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point():  # distinct experts for each token id
                order = torch.rand(len(tensor), settings["n_routed_experts"]).argsort()
                tensor.copy_(order[:, : tensor.shape[1]])
            elif name.endswith(("position_bias", "sinks", "base")):
                tensor.normal_()
            elif name.endswith(("A_log", "dt_bias")):  # the defaults erase the state at each step
                tensor.normal_(-2.5, 1)
            elif tensor.dim() > 1:
                tensor.normal_(0, tensor.shape[-1] ** -0.5)
            else:
                tensor.normal_(*((0, 0.1) if "bias" in name else (1, 0.3)))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return folder


def transformers_logits(folder: Path, token_ids: Sequence[int], **options: Any) -> Any:
    """FP32 logits by transformers' own loader, and not by zoo's reference."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0]


def transformers_greedy(
    folder: Path, prompts: Sequence[Sequence[int]], count: int
) -> list[list[int]]:
    """Each prompt's next tokens. Every one comes from a forward pass over the whole sequence."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    results = []
    with torch.no_grad():
        for prompt in prompts:
            tokens = list(prompt)
            for _ in range(count):
                tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
            results.append(tokens[len(prompt) :])
    return results


def assert_agrees_with_transformers(
    folder: Path,
    tokens: int = 150,
    prompts: Sequence[int] = (),
    *,
    plain: Path | None = None,
    platform: str = "auto",
) -> None:
    """Compare a checkpoint's FP32 logits for random `tokens` with those of `from_pretrained`.

    For a prompt of each length in `prompts`, four greedy tokens must be equal too.
    transformers reads `plain`, if that folder holds the same values in another format.
    """
    model, ids = load(folder, platform=platform, dtype="float32"), random_ids(tokens)
    expected = transformers_logits(plain or folder, ids)
    torch.testing.assert_close(model.logits(ids), expected, atol=1e-3, rtol=0)
    if texts := [random_ids(length, seed=length) for length in prompts]:
        ours = [one.token_ids for one in model.generate(texts, max_tokens=4, ignore_eos=True)]
        assert ours == transformers_greedy(plain or folder, texts, 4)


def random_ids(length: int, seed: int = 0, vocabulary: int = 256) -> list[int]:
    """Seeded token ids from 2 up, since small configs give 0 and 1 special meanings."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, vocabulary, (length,), generator=generator).tolist()


def edit_json(path: Path, *, drop: Collection[str] = (), **changes: Any) -> None:
    """Change or drop keys of a JSON file."""
    content = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


def edit_tensors(folder: Path, edit: Callable[[dict[str, Tensor]], object]) -> None:
    """Let `edit` change the tensors of a checkpoint that is one file."""
    (file,) = folder.glob("model*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    edit(tensors)
    file.unlink()
    save_file(tensors, file, metadata={"format": "pt"})


def quantize_fp8(
    folder: Path,
    block: tuple[int, int] = (128, 128),
    scale_name: str = ".weight_scale_inv",
    powers_of_two: bool = False,
) -> Path:
    """Store the projections as FP8 blocks. Returns a folder of the same values in FP32."""
    plain = Path(shutil.copytree(folder, f"{folder}-plain"))
    exact = {}

    def quantize(tensors: dict[str, Tensor]) -> None:
        for name, weight in list(tensors.items()):
            if not _PROJECTIONS.search(name):
                continue
            codes = torch.empty(weight.shape, dtype=torch.float8_e4m3fn)
            corners = [range(0, size, edge) for size, edge in zip(weight.shape, block, strict=True)]
            scales = torch.empty([len(starts) for starts in corners])
            for (i, row), (j, column) in itertools.product(*map(enumerate, corners)):
                window = slice(row, row + block[0]), slice(column, column + block[1])
                scale = weight[window].abs().max() / 448 * 2 ** ((i + 2 * j) % 3)
                scales[i, j] = 2 ** scale.log2().ceil() if powers_of_two else scale
                codes[window] = (weight[window] / scales[i, j]).to(codes.dtype)
                weight[window] = codes[window].float() * scales[i, j]
            tensors[name], exact[name] = codes, weight
            stored = scales.to(torch.float8_e8m0fnu) if powers_of_two else scales
            tensors[name.removesuffix(".weight") + scale_name] = stored

    edit_tensors(folder, quantize)
    edit_tensors(plain, lambda tensors: tensors.update(exact))
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    edit_json(folder / "config.json", quantization_config=quantization)
    return plain
