"""The gated delta net: linear attention whose whole memory is one FP32 matrix a head."""

import torch
from torch import Tensor

from zoo_core.layers import (
    CausalConv1d,
    ColumnParallelLinear,
    Module,
    RowParallelLinear,
    cache,
    weight,
)
from zoo_core.plugin import Spec, Stored, scale
from zoo_qwen3_5.config import Qwen35Config
from zoo_qwen3_5.kernels import chunked, gates
from zoo_qwen3_5.kernels.chunked import CHUNK
from zoo_qwen3_5.kernels.heads import Heads
from zoo_qwen3_5.kernels.recurrent import delta_step


class GatedDeltaNet(Module):
    def __init__(self, c: Qwen35Config, spec: Spec) -> None:
        width, count, shard = c.hidden_size, c.linear_num_value_heads, spec.ranks.shard
        dims = c.linear_key_head_dim, c.linear_value_head_dim
        heads = Heads(c.linear_num_key_heads, count, *dims)
        own_keys = spec.ranks.part(heads.keys, "linear_num_key_heads")
        own = Heads(own_keys, spec.ranks.part(count, "linear_num_value_heads"), *dims)
        qkv = {"in_proj_qkv": heads.width}
        sizes = heads.key_width, heads.key_width, heads.value_width
        self.delta_qkv = ColumnParallelLinear(
            width, heads.width, spec, stored=qkv, sections=[(size, None) for size in sizes]
        )
        self.delta_gate = ColumnParallelLinear(width, sizes[2], spec).stored_as("in_proj_z")
        rates = {"in_proj_a": count, "in_proj_b": count}
        self.delta_rates = ColumnParallelLinear(  # an error in a decay compounds with every token
            width, 2 * count, spec, stored=rates, sections=[(count, None)] * 2, w8a8=False
        )
        self.conv1d = CausalConv1d(sizes, c.linear_conv_kernel_dim, spec)
        # A state lasts up to hundreds of tokens. Published heads reach A_log 4.9 and dt_bias 4.
        rate = Stored(shape=(count,), mean=-2.0, std=1.3, stress_range=(-5.0, 5.0))
        self.decay_rate = weight({"A_log": rate}, prepare=lambda log: -shard(log).exp()[None])
        bias = Stored(shape=(count,), mean=-2.0, std=0.3, stress_range=(-2.0, 4.0))
        self.dt_bias = weight(bias, prepare=lambda whole: shard(whole)[None])
        self.delta_gates = gates.delta_gates(own.values)
        self.delta_rule = DeltaRule(own, spec.drafting)
        self.norm = weight({"norm.weight": scale(heads.value_dim)})
        self.gated_norm = gates.gated_norm(heads.value_dim, c.rms_norm_eps, spec.dtype)
        output = RowParallelLinear(heads.value_width, width, spec, residual=True)
        self.delta_out = output.stored_as("out_proj")

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        qkv = self.conv1d(self.delta_qkv(x))
        decays, betas = self.delta_gates(self.delta_rates(x), self.decay_rate, self.dt_bias)
        read, dim = self.delta_rule(qkv, decays, betas), self.norm.shape[1]
        normed = self.gated_norm(read.view(-1, dim), self.delta_gate(x).view(-1, dim), self.norm)
        return self.delta_out(normed.view(len(x), -1), residual)


class DeltaRule(Module):
    """What each token reads from its heads' states, which it updates first.

    When `drafting`, a sequence keeps two states: those before its latest even and odd positions.
    A draft's update then leaves the state before it, from which its position can run again.
    """

    def __init__(self, heads: Heads, drafting: bool = False) -> None:
        self.heads, self.copies = heads, 1 + drafting
        rows = self.copies * heads.state_rows
        self.states = cache(heads.value_dim, torch.float32, rows_per_sequence=rows)
        self.delta_sums = chunked.delta_sums(heads.values)
        self.delta_solve = chunked.delta_solve(heads)
        self.delta_scan = chunked.delta_scan(heads, moves=drafting)
        self.delta_step = delta_step(heads, moves=drafting)

    def forward(self, qkv: Tensor, decays: Tensor, betas: Tensor) -> Tensor:
        heads, step, states = self.heads, self.step, self.states
        step.clear_new_sequences(states, self.copies * heads.state_rows)
        read = self._blank(len(qkv), heads.value_width)
        spans, tiles, *decodes = step.derived("delta rule", self._plan)
        if len(spans):
            masks = chunked.masks(step.device)
            down, across = (len(tiles) * CHUNK, heads.values), (len(tiles) * heads.values, CHUNK)
            sums = [self._blank(*shape) for shape in (down, across, down)]
            self.delta_sums(decays, betas, tiles, masks, *sums)
            widths = heads.value_dim, heads.key_dim, heads.key_dim, heads.key_dim, CHUNK
            solved = [self._blank(len(tiles) * heads.values * CHUNK, width) for width in widths]
            self.delta_solve(qkv, tiles, masks, *sums, *solved)
            self.delta_scan(spans, tiles, sums[0], *solved, states, states, read)
        for tokens in filter(len, decodes):
            self.delta_step(qkv, decays, betas, tokens, states, states, read)
        return read

    def _blank(self, *shape: int) -> Tensor:
        return self.launch.blank(shape, torch.float32)

    def _plan(self) -> list[Tensor]:
        """Each prefill's first tile, number of tiles and slots; the tiles; and then, for the first
        tokens of the decodes and for their drafts, each row and its slots.
        """
        step, longest = self.step, self.copies
        tables: list[list[tuple[int, ...]]] = [[] for _ in range(2 + longest)]
        spans, tiles, *decodes = tables
        for number, (chunk, row) in enumerate(zip(step.chunks, step.first_rows, strict=True)):
            if (length := len(chunk.token_ids)) <= longest:
                for at in range(length):
                    decodes[at].append((row + at, *self._slots(chunk.slot, chunk.start + at, 1)))
                continue
            firsts = range(0, length, CHUNK)
            spans.append((len(tiles), len(firsts), *self._slots(chunk.slot, chunk.start, length)))
            tiles += [
                (row + at, min(CHUNK, length - at), number, chunk.start + at) for at in firsts
            ]
        return [step.table(rows) for rows in tables]

    def _slots(self, slot: int, start: int, length: int) -> tuple[int, ...]:
        """Where the state before these positions is and, with two copies, where it goes after."""
        if self.copies == 1:
            return (slot,)
        return 2 * slot + start % 2, 2 * slot + (start + length) % 2
