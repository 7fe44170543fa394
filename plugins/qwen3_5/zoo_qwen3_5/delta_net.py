"""The gated delta net: linear attention whose whole memory is one FP32 matrix a head."""

from itertools import accumulate

import torch
from torch import Tensor

from zoo_core.ops import Projection
from zoo_core.ops.linear import linear
from zoo_core.ops.tiles import ceil_div
from zoo_core.plugin import (
    Cache,
    Checkpoint,
    Kernel,
    Launcher,
    Spec,
    Step,
    Stored,
    Tensors,
    matrix,
    scale,
)
from zoo_qwen3_5.config import Qwen35Config
from zoo_qwen3_5.convolution import ShortConvolution
from zoo_qwen3_5.kernels import chunked, gates
from zoo_qwen3_5.kernels.chunked import CHUNK
from zoo_qwen3_5.kernels.heads import Heads
from zoo_qwen3_5.kernels.recurrent import delta_step


class GatedDeltaNet:
    def __init__(self, config: Qwen35Config, spec: Spec) -> None:
        c, width = config, config.hidden_size
        self.config, self.spec = config, spec
        dims = c.linear_key_head_dim, c.linear_value_head_dim
        self._all = Heads(c.linear_num_key_heads, c.linear_num_value_heads, *dims)
        self._heads = Heads(
            spec.ranks.part(c.linear_num_key_heads, "linear_num_key_heads"),
            spec.ranks.part(c.linear_num_value_heads, "linear_num_value_heads"),
            *dims,
        )
        self._convolution = ShortConvolution(self._heads.width, c.linear_conv_kernel_dim)
        self._qkv = Projection("delta_qkv", width, self._heads.width, spec)
        self._gate = Projection("delta_gate", width, self._all.value_width, spec, "outputs")
        self._output = Projection("delta_out", self._all.value_width, width, spec, "inputs", True)

    def layout(self, prefix: str) -> dict[str, Stored]:
        heads, width, taps = self._all, self.config.hidden_size, self._convolution.taps
        stored = {
            "in_proj_qkv.weight": matrix(heads.width, width, "fp8"),
            "in_proj_z.weight": matrix(heads.value_width, width, "fp8"),
            "in_proj_a.weight": matrix(heads.values, width),
            "in_proj_b.weight": matrix(heads.values, width),
            "conv1d.weight": Stored(shape=(heads.width, 1, taps), std=taps**-0.5),
            # Drawn so that a state lasts from a few tokens to a few hundred.
            "A_log": Stored(shape=(heads.values,), mean=-2.0, std=1.3),
            "dt_bias": Stored(shape=(heads.values,), mean=-2.0, std=0.3),
            "norm.weight": scale(heads.value_dim),
            "out_proj.weight": matrix(width, heads.value_width, "fp8"),
        }
        return {f"{prefix}.{name}": tensor for name, tensor in stored.items()}

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors:
        share, heads, wide = self.spec.ranks.share, self._all, self.spec.projection_dtype

        def read(name: str, dtype: torch.dtype = torch.float32) -> Tensor:
            return checkpoint.read(f"{prefix}.{name}", dtype)

        def own(qkv: Tensor) -> Tensor:
            sizes = [heads.key_width, heads.key_width, heads.value_width]
            return torch.cat([share(part) for part in torch.split(qkv, sizes)])

        # Never in INT8: an error in a decay compounds with every token.
        rates = [share(read(f"in_proj_{name}.weight", self.spec.dtype)) for name in "ab"]
        return {
            **self._qkv.weights(own(read("in_proj_qkv.weight", wide))),
            **self._gate.weights(read("in_proj_z.weight", wide)),
            **self._output.weights(read("out_proj.weight", wide)),
            "delta_rates": torch.cat(rates),
            "taps": own(read("conv1d.weight"))[:, 0].T,
            "decay_scale": -share(read("A_log")).exp()[None],
            "decay_bias": share(read("dt_bias"))[None],
            "delta_norm": read("norm.weight")[None],
        }

    def kernels(self) -> dict[str, Kernel]:
        c, heads, dtype = self.config, self._heads, self.spec.dtype
        return {
            **self._qkv.kernels(),
            **self._convolution.kernels(),
            "delta_rates": linear(c.hidden_size, 2 * heads.values, dtype),
            "delta_gates": gates.delta_gates(heads.values),
            **chunked.kernels(heads),
            "delta_step": delta_step(heads),
            **self._gate.kernels(),
            "gated_norm": gates.gated_norm(heads.value_dim, c.rms_norm_eps, dtype),
            **self._output.kernels(),
        }

    def caches(self) -> dict[str, Cache]:
        heads = self._heads
        states = Cache(heads.value_dim, torch.float32, rows_per_sequence=heads.state_rows)
        return {"states": states, "history": self._convolution.cache()}

    def __call__(
        self,
        launch: Launcher,
        x: Tensor,
        residual: Tensor,
        weights: Tensors,
        caches: Tensors,
        step: Step,
    ) -> Tensor:
        qkv = self._qkv(launch, x, weights)
        qkv = self._convolution(launch, qkv, weights["taps"], caches["history"], step)
        rates = launch("delta_rates", x, weights["delta_rates"])
        decays, betas = launch("delta_gates", rates, weights["decay_scale"], weights["decay_bias"])
        mixed = delta_rule(launch, self._heads, qkv, decays, betas, caches["states"], step)
        by_head = (
            t.view(-1, self._heads.value_dim) for t in (mixed, self._gate(launch, x, weights))
        )
        normed = launch("gated_norm", *by_head, weights["delta_norm"])
        return self._output(launch, normed.view(len(x), -1), weights, residual)


def delta_rule(
    launch: Launcher,
    heads: Heads,
    qkv: Tensor,
    decays: Tensor,
    betas: Tensor,
    states: Tensor,
    step: Step,
) -> Tensor:
    """What each token reads from its heads' states, which are updated in place."""
    step.clear_new_sequences(states, heads.state_rows)
    mixed = launch.blank([len(qkv), heads.value_width], torch.float32)
    spans, singles = step.derived("delta rule", lambda: _plan(step))
    if len(spans):
        tiles, masks = step.prefill_tiles(CHUNK), chunked.masks(step.device)
        sums = [
            launch.blank(shape, torch.float32) for shape in chunked.sum_shapes(heads, len(tiles))
        ]
        launch("delta_sums", decays, betas, tiles, masks, *sums)
        rows = len(tiles) * heads.values * CHUNK
        solved = [launch.blank([rows, width], torch.float32) for width in chunked.widths(heads)]
        launch("delta_solve", qkv, tiles, masks, *sums, *solved)
        launch("delta_scan", spans, tiles, sums[0], *solved, states, states, mixed)
    if len(singles):
        launch("delta_step", qkv, decays, betas, singles, states, states, mixed)
    return mixed


def _plan(step: Step) -> tuple[Tensor, Tensor]:
    """Each prefill's first tile, number of tiles and slot; and each decode's row and slot."""
    prefills = [chunk for chunk in step.chunks if len(chunk.token_ids) > 1]
    counts = [ceil_div(len(chunk.token_ids), CHUNK) for chunk in prefills]
    spans = zip(accumulate(counts, initial=0), counts, [c.slot for c in prefills], strict=False)
    rows = zip(step.first_rows, step.chunks, strict=True)
    singles = [(row, chunk.slot) for row, chunk in rows if len(chunk.token_ids) == 1]
    return step.table(list(spans)), step.table(singles)
