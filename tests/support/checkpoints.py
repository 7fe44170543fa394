"""Small checkpoints, written by transformers, in which every tensor matters."""

import itertools
import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from zoo_core.testing import synthetic_checkpoint

FP8_NAMES = re.compile(r"\.(\w*(?<!weights)_proj\w*|w[qko]\w*|w[123])\.weight$")
TINY_QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 320,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_theta": 1000000,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def save_checkpoint(folder, config=TINY_QWEN3, *, dtype=torch.float32, shard="1GB", **changes):
    torch.manual_seed(0)
    config = json.loads(json.dumps({**config, **changes}))  # transformers edits nested dicts
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point():  # distinct experts for each token id
                tensor.copy_(
                    torch.rand(len(tensor), config["n_routed_experts"]).argsort()[
                        :, : tensor.shape[1]
                    ]
                )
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


def transformers_logits(folder, token_ids):
    """By transformers' own loader, not zoo's reference."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0]


def transformers_greedy(folder, prompts, count):
    """Uncached: every token comes from a forward pass over the whole sequence."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    results = []
    with torch.no_grad():
        for prompt in prompts:
            tokens = list(prompt)
            for _ in range(count):
                tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
            results.append(tokens[len(prompt) :])
    return results


def random_ids(length, seed=0, vocabulary=256):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(2, vocabulary, (length,), generator=generator).tolist()


def edit_json(path, *, drop=(), **changes):
    content = {**json.loads(path.read_text()), **changes}
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


def edit_tensors(folder, edit):
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def save_byte_tokenizer(folder, chat_template=None):
    """256 tokens, one a byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template)
    wrapped.save_pretrained(folder)
    return wrapped


def quantize_fp8(folder, block=(128, 128), scale_name=".weight_scale_inv", powers_of_two=False):
    """Store the projections as FP8 blocks. Returns a folder of the same values in FP32."""
    plain = Path(shutil.copytree(folder, f"{folder}-plain"))
    exact = {}

    def quantize(tensors):
        for name, weight in list(tensors.items()):
            if not FP8_NAMES.search(name):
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


def save_published(folder, config, *, quantized=True, speculative=None, **changes):
    """Synthetic weights in the published layout, which transformers does not write."""
    config = {**config, **changes}
    if quantized:
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    synthetic_checkpoint(folder, config, speculative=speculative)
    (shard,) = folder.glob("*.safetensors")
    shard.rename(folder / "model.safetensors")
    (folder / "model.safetensors.index.json").unlink()
    return folder
