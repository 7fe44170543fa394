"""Turn a float checkpoint into an INT8 one, as ModelSlim or compressed-tensors would store it.

Beside the files comes what they mean: transformers' own model, with each projection's formula.
"""

import json
import re
from fnmatch import fnmatchcase

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModelForCausalLM

from support.checkpoints import edit_json

DESCRIPTION = "quant_model_description.json"


def _codes(weight, kind):
    highest = 7 if kind == "W4A8_DYNAMIC" else 100  # short of 127, so a second rounding would show
    scales = weight.abs().amax(1, keepdim=True) / highest
    return (weight / scales).round().to(torch.int8), scales


def _modelslim(kind, codes, scales, bias, step, offset, half):
    tensors = {"weight": codes}
    if kind != "W8A8":
        tensors |= {"weight_scale": scales, "weight_offset": torch.zeros_like(scales)}
    if kind == "W4A8_DYNAMIC":
        nibbles = codes.int() % 16
        tensors["weight"] = (nibbles[0::2] + 16 * nibbles[1::2]).to(torch.uint8).view(torch.int8)
        tensors["scale_bias"] = 8 * (codes * scales).sum(1, keepdim=True)
    if kind in ("W8A8", "W8A8_MIX"):
        deq = step * scales[:, 0]
        tensors |= {
            "input_scale": step,
            "input_offset": offset,
            "deq_scale": deq.view(torch.int32).long() if half else deq,
            "quant_bias": (bias / deq - offset * codes.sum(1)).round().int(),
        }
    return tensors


def _compressed(kind, codes, scales, bias, step, offset, half):
    static = {"input_scale": step, "input_zero_point": offset.to(torch.int8)}
    return {"weight": codes, "weight_scale": scales, **(static if kind == "W8A8" else {})}


def group(static=False, **weights):
    inputs = {"strategy": "tensor" if static else "token", "dynamic": not static}
    return {
        "targets": ["Linear"],
        "weights": {"num_bits": 8, "type": "int", "strategy": "channel", **weights},
        "input_activations": {"num_bits": 8, "type": "int", "symmetric": not static, **inputs},
    }


def quantize(folder, recipe, *, tool="modelslim", biased="", half=False):
    """`recipe` gives a type to the matrices that match each pattern, and the first match wins.

    Modules that match the expression `biased` gain a bias. `half` stores as for an FP16 model.
    Returns a function from token ids to the right logits, which knows only `nn.Linear` modules.
    """
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    modules, tensors = dict(model.named_modules()), load_file(folder / "model.safetensors")
    types = dict.fromkeys(tensors, "FLOAT")
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]:
        weight, module = tensors[f"{name}.weight"], modules.get(name)
        if biased and re.search(biased, name):
            gained = tensors[f"{name}.bias"] = 0.2 * torch.randn(len(weight))
            types[f"{name}.bias"] = "FLOAT"
            if module:
                module.register_forward_hook(lambda _, x, y, gained=gained: y + gained)
        kind = next((k for pattern, k in recipe.items() if fnmatchcase(name, pattern)), "FLOAT")
        if kind == "FLOAT" or weight.dim() != 2:
            continue
        codes, scales = _codes(weight, kind)
        step, offset = 0.02 + 0.01 * torch.rand(1), torch.randint(5, 30, (1,)).float()
        bias = tensors.get(f"{name}.bias", torch.zeros(len(weight)))
        if kind == "W8A8" and f"{name}.bias" in tensors:  # so that folding it in is exact
            bias.copy_((bias / (step * scales[:, 0])).round() * step * scales[:, 0])
        store = _modelslim if tool == "modelslim" else _compressed
        for suffix, tensor in store(kind, codes, scales, bias, step, offset, half).items():
            tensors[f"{name}.{suffix}"], types[f"{name}.{suffix}"] = tensor, kind
        if module:
            own = bias if getattr(module, "bias", None) is not None else None
            module.forward = _formula(codes * scales, own, *(step, offset) * (kind == "W8A8"))
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    (folder / "model.safetensors").unlink()
    if tool == "modelslim":
        _save_in_two(folder, tensors)
        (folder / DESCRIPTION).write_text(
            json.dumps({**types, "version": "1.0.0", "group_size": 0})
        )
    else:
        save_file(tensors, folder / "model.safetensors")
        groups = {kind: group(kind == "W8A8") for kind in recipe.values() if kind != "FLOAT"}
        settings = {"quant_method": "compressed-tensors", "format": "int-quantized"}
        edit_json(folder / "config.json", quantization_config=settings | {"config_groups": groups})
    return lambda ids: model(torch.tensor([ids])).logits[0]


def _formula(weight, bias, step=None, offset=0):
    def forward(x):
        scale = x.abs().amax(-1, keepdim=True) / 127 if step is None else step
        codes = (x / scale + offset).round().clamp(-128, 127)
        return functional.linear((codes - offset) * scale, weight, bias)

    return forward


def _save_in_two(folder, tensors):
    files = {
        name: f"quant_model_weights-0000{number % 2 + 1}-of-00002.safetensors"
        for number, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: t for name, t in tensors.items() if files[name] == file}, folder / file)
    index = folder / "quant_model_weights.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
