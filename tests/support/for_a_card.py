"""A suite as it would be written for a card. test_exec.py runs it under `zoo exec --checks`."""

import copy

import pypto
import pytest
import torch
import torch_npu

from zoo_ascend.stand_in import STREAM
from zoo_core import ZooError

F32, DYNAMIC = pypto.DT_FP32, pypto.DYNAMIC


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def scale(x: pypto.Tensor([DYNAMIC, 32], F32), out: pypto.Tensor([DYNAMIC, 32], F32), by: float):
    for row in pypto.loop(0, x.shape[0], 8):
        pypto.set_vec_tile_shapes(8, 32)
        out[row:, 0:] = pypto.view(x, [8, 32], [row, 0]) * by


def run_from_host(*tensors):
    pypto.runtime._device_run_once_data_from_host(*map(pypto.from_torch, tensors))


def test_tensors_are_made_on_the_card_and_moves_copy():
    host = torch.arange(6.0)
    made = [
        host.npu(),
        host.to("npu:0"),
        torch.arange(6.0, device="npu"),
        torch.tensor(host.tolist(), device="npu"),
        torch.zeros(6, device="npu").copy_(host),
        copy.deepcopy(host.npu()),
    ]
    host += 1
    for tensor in made:
        tensor.cpu().zero_()
        assert (tensor.device, tensor.tolist()) == (torch.device("npu:0"), [0, 1, 2, 3, 4, 5])
    made[0][2:].view(2, 2)[1] = 9
    assert made[0].unsqueeze_(0).tolist() == [[0, 1, 2, 3, 9, 9]]
    assert torch.add(made[1], 1, out=torch.empty(0, device="npu")).shape == (6,)
    assert f"{made[1].max():.1f} {made[1][:1]}" == "5.0 tensor([0.], device='npu:0')"


def test_a_module_moves_to_the_card():
    layer, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
    expected = layer(x)
    with torch.inference_mode():
        torch.testing.assert_close(layer.to("npu")(x.npu()).cpu(), expected)


def test_devices_do_not_mix():
    x = torch.ones(8, 32)
    with pytest.raises(RuntimeError, match="same device"):
        x.npu() + x
    with pytest.raises(TypeError, match="cpu"):
        x.npu().numpy()
    with pytest.raises(RuntimeError, match="same device"):
        scale(x.npu(), x, 2.0)
    with pytest.raises(ZooError, match="on the host"):
        scale(x, x.clone(), 2.0)
    with pytest.raises(ZooError, match="no device 8"):
        torch.npu.set_device(8)
    with torch.npu.device(1):
        second = x.npu()
    assert (second + 1).device == x.npu().to("npu:1").device == torch.device("npu:1")
    with pytest.raises(RuntimeError, match="npu:0 and npu:1"):
        x.npu() + second


def test_views_share_their_storage():
    x = torch.ones(8, 32, device="npu")
    assert x[2:].view(-1).untyped_storage() is x.untyped_storage()
    assert x.clone().untyped_storage() is not x.untyped_storage()


@torch.inference_mode()
def test_only_reading_back_waits_for_the_card():
    before, uploads = STREAM.synchronisations, STREAM.uploads
    x = torch.ones(9, 32).npu() + 1
    out = torch.empty_like(x)
    scale(x, out, by=3.0)
    assert (STREAM.synchronisations, STREAM.uploads) == (before, uploads + 1)
    assert out[8, 0].item() == out.cpu()[0, 0] == 6
    torch.npu.synchronize()
    assert STREAM.synchronisations == before + 3


def test_a_captured_graph_runs_only_when_it_is_replayed():
    x, out = torch.ones(2, 9, 32, device="npu")
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        x += 1
        scale(x + 1, out, 2.0)
        total = out[0].sum()
        with pytest.raises(ZooError, match="capture"):
            total.item()
    assert x.max() == out.max() == 1
    for expected in (6, 8):
        graph.replay()
        assert total == expected * 32


def test_functions_run_between_jit_kernels():
    for factor in (2.0, 5.0):
        out, x = pypto.tensor([12, 32], F32), pypto.tensor([12, 32], F32)  # unnamed, out of order
        with pypto.function("scaled", x, out):
            for row in pypto.loop(0, 12, 8):
                pypto.set_vec_tile_shapes(8, 32)
                out[row:, 0:] = pypto.view(x, [8, 32], [row, 0]) * factor
        values, result = torch.randn(2, 12, 32)
        run_from_host(values, result)
        on_card = torch.empty(12, 32, device="npu")
        scale(values.npu(), on_card, factor)
        assert torch.equal(result, values * factor)
        assert torch.equal(result, on_card.cpu())
    with pytest.raises(ZooError, match=r"for_a_card.py:\d+\) must have shape \[12, 32\]"):
        run_from_host(values[:3], result)


def test_a_function_that_fails_spoils_no_later_one():
    x, out = pypto.tensor([8, 32], F32, "x"), pypto.tensor([8, 32], F32, "out")
    with pytest.raises(Exception, match="division by zero"), pypto.function("broken", x, out):
        out[:] = x * (1 / 0)
    with pytest.raises(ZooError, match="nothing to run"):
        run_from_host(*torch.ones(2, 8, 32))
    test_functions_run_between_jit_kernels()


def test_slips_that_a_card_forgives_are_warned_of():
    x, out = pypto.tensor([24, 32], F32, "x"), pypto.tensor([24, 32], F32, "out")
    with pypto.function("slips", x, out):
        for row in pypto.loop(0, 16, 8):
            pypto.set_vec_tile_shapes(8, 32)
            tile = pypto.view(x, [8, 32], [row, 0], valid_shape=[24 - row, 32])
            out[row:, 0:] = pypto.rsqrt(tile) + 1.0
    result = torch.zeros(24, 32)
    with pytest.warns(UserWarning, match="kernel slips") as caught:
        run_from_host(torch.ones(24, 32), result)
    assert result[:, 0].tolist() == [2] * 16 + [0] * 8
    assert "larger than its tile" in str(caught[0].message)
    assert "out[16, 0] was never written" in str(caught[-1].message)


def test_torch_npus_ops_follow_their_definitions():
    x = torch.tensor([[1.0, -4.0], [0.5, 0.125]], device="npu")
    quantised, scales = torch_npu.npu_dynamic_quant(x)
    assert quantised.tolist() == [[32, -127], [127, 32]]
    torch.testing.assert_close(scales.cpu(), torch.tensor([4, 0.5]) / 127)
    weights = torch_npu.npu_format_cast(torch.tensor([[1], [2]]).char().npu(), 29)
    assert torch_npu.get_npu_format(weights) == torch_npu.Format.FRACTAL_NZ
    options = {"pertoken_scale": x[0], "bias": weights[1].int(), "output_dtype": torch.float16}
    product = torch_npu.npu_quant_matmul(quantised, weights, x[1, :1], **options)
    assert product.tolist() == [[(32 - 254 + 2) * 0.5], [(127 + 64 + 2) * 0.5 * -4]]
    shifted = torch_npu.npu_quantize(x, x[1], x[0], torch.qint8, -1)
    assert shifted.tolist() == [[3, -36], [2, -3]]
    torch.testing.assert_close(torch_npu.npu_swiglu(x)[0].item(), -2.9242343)
    normed, _ = torch_npu.npu_rms_norm(x, x[0])
    torch.testing.assert_close(normed.cpu(), torch.rms_norm(x.cpu(), [2], x[0].cpu(), 1e-6))
