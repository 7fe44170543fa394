"""The loader's dequantiser and the reference's, against blocks worked out by hand."""

import json

import pytest
import torch
from safetensors.torch import save_file

from zoo_core import ZooError
from zoo_core.plugin.layout import matrix
from zoo_core.reference import StoredTensors
from zoo_runner.checkpoint.reader import SafetensorsCheckpoint

# E4M3: a sign, four exponent bits biased by 7, and three of mantissa.
CODES = {0x38: 1.0, 0x3C: 1.5, 0xC0: -2.0, 0x7E: 448.0, 0x01: 2.0**-9, 0x00: 0.0}


def save(folder, tensors):
    save_file(tensors, folder / "model.safetensors")
    quantization = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))


def by_loader(folder, shape):
    checkpoint = SafetensorsCheckpoint(folder, {"w.weight": matrix(*shape)}, (128, 128))
    return checkpoint.read("w.weight", torch.float32)


def by_reference(folder, shape):
    return StoredTensors(folder)["w.weight"]


def fp8(codes):
    return codes.to(torch.uint8).view(torch.float8_e4m3fn)


@pytest.mark.parametrize("read", [by_loader, by_reference])
def test_fp8_with_partial_edge_blocks(tmp_path, read):
    codes = torch.full((576, 192), 0x38)
    codes[575, 186:] = torch.tensor(list(CODES))
    scales = torch.tensor([[1.0, 2], [3, 4], [5, 6], [7, 8], [9, 0.25]])
    save(tmp_path, {"w.weight": fp8(codes), "w.weight_scale_inv": scales})
    values = read(tmp_path, (576, 192))
    corners = {(0, 96): 1, (127, 127): 1, (127, 128): 2, (128, 127): 3, (511, 191): 8, (512, 0): 9}
    assert {place: values[place].item() for place in corners} == corners
    assert values[575, 186:].tolist() == [value / 4 for value in CODES.values()]
    assert values[:512].sum() == 128 * (128 * (1 + 3 + 5 + 7) + 64 * (2 + 4 + 6 + 8))


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        ({}, "w.weight is quantised, but w.weight_scale_inv"),
        (
            {"w.weight_scale_inv": torch.ones(4, 2)},
            r"weight_scale_inv .* \[4, 2\], but .* \[5, 2\]",
        ),
    ],
)
def test_missing_or_misshapen_scales_are_named(tmp_path, scales, message):
    save(tmp_path, {"w.weight": fp8(torch.zeros(576, 192)), **scales})
    with pytest.raises(ZooError, match=message):
        by_loader(tmp_path, (576, 192))


def test_scales_beside_a_plain_tensor_are_unused(tmp_path):
    save(tmp_path, {"w.weight": torch.ones(2, 2), "w.weight_scale_inv": torch.ones(1, 1)})
    with pytest.raises(ZooError, match="weight_scale_inv, which the model would not use"):
        by_loader(tmp_path, (2, 2))


@pytest.mark.parametrize("read", [by_loader, by_reference])
def test_packed_fp4_with_e8m0_scales(tmp_path, read):
    packed = torch.zeros(2, 32, dtype=torch.uint8)
    packed[0, :4] = torch.tensor([0x10, 0x32, 0x54, 0x76])
    packed[1, 15:17] = torch.tensor([0xF9, 0x2D])
    exponents = torch.tensor([[127, 0], [128, 125]], dtype=torch.uint8)
    scales = exponents.view(torch.float8_e8m0fnu)
    save(tmp_path, {"w.weight": packed.view(torch.int8), "w.scale": scales})
    values = read(tmp_path, (2, 64, "fp4"))
    assert values[0, :8].tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert values[1, 30:34].tolist() == [-1, -12, -0.75, 0.25]
    assert values.count_nonzero() == 11
