"""Thirty bugs, as patches to the source, and whether `zoo run --validate` fails on each.

They were chosen before any was tried. To try some: python benchmarks/bugs.py NUMBER ...
"""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from zoo_core.host.cache import scratch_dir
from zoo_core.testing import synthetic_checkpoint

ROOT = Path(__file__).parents[1]
PACKAGES = [path for path in (*ROOT.glob("zoo_*"), *ROOT.glob("plugins/*/zoo_*")) if path.is_dir()]

_SMALL = {
    "vocab_size": 2000,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 32768,
}
_QWEN3 = {**_SMALL, "model_type": "qwen3"}
_STRETCH = {"factor": 4.0, "original_max_position_embeddings": 8192}
_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_V32, _V4 = (
    json.loads((ROOT / f"plugins/{plugin}/tests/tiny.json").read_bytes()) | _FP8
    for plugin in ("deepseek_v3_2", "deepseek_v4")
)
# Small checkpoints, for the settings that no listed model has, or none that is quick to validate.
CHECKPOINTS = {
    "window": {**_QWEN3, "use_sliding_window": True, "sliding_window": 500, "max_window_layers": 1},
    "yarn": {**_QWEN3, "rope_scaling": {"rope_type": "yarn", **_STRETCH}},
    "llama3": {
        **_SMALL,
        "model_type": "llama",
        "rope_scaling": {
            "rope_type": "llama3",
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            **_STRETCH,
        },
    },
    "experts": {
        **_SMALL,
        "model_type": "qwen3_moe",
        "num_experts": 64,
        "moe_intermediate_size": 64,
    },
    "delta-net": {
        **_SMALL,
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
    },
    "v3.2": {**_V32, "num_hidden_layers": 2, "num_nextn_predict_layers": 1},
    "v4": {**_V4, "num_hidden_layers": 3},
}


@dataclass(frozen=True)
class Bug:
    what: str
    model: str
    """A listed name or one of `CHECKPOINTS`, and any options."""
    right: str
    """It occurs once in all the source, in whichever file and however it is wrapped."""
    wrong: str


KERNELS = [
    Bug(
        "the heads of one prefill body share a softmax",
        "qwen3-14b",
        "[OnlineSoftmax(PREFILL_TOKENS, head_dim, tokens) for _ in own]",
        "[OnlineSoftmax(PREFILL_TOKENS, head_dim, tokens)] * len(own)",
    ),
    Bug(
        "decode steps through a task's queries by the wrong stride",
        "smollm2-135m",
        "row + n * group, group)",
        "row + n * 2, group)",
    ),
    Bug(
        "every block of a projection adds the first block of the residual",
        "smollm2-135m",
        "[tile_rows, columns.block], [row, column])",
        "[tile_rows, columns.block], [row, 0])",
    ),
    Bug(
        "an INT8 SwiGLU scales its up projection by the gate's scales",
        "smollm2-135m --quantization w8a8",
        "_dequantized(ups, x_scales, up_scales,",
        "_dequantized(ups, x_scales, gate_scales,",
    ),
    Bug(
        "an expert's later tiles repeat its first rows",
        "experts",
        "starts[0, expert] + offset,",
        "starts[0, expert] + 0,",
    ),
    Bug(
        "the sort by expert forgets the pairs of earlier tiles",
        "experts",
        "next_row[:] = next_row + pypto.sum(hits, 0, keepdim=True)",
        "next_row[:] = next_row + 0.0",
    ),
    Bug(
        "the picked id passes through FP16",
        "smollm2-135m",
        "pypto.cast(best, DT_INT32,",
        "pypto.cast(pypto.cast(best, pypto.DT_FP16), DT_INT32,",
    ),
    Bug(
        "the delta rule's decode finds a slot's state by the heads of one body",
        "delta-net",
        "whole_rows(states, (slot * count + head) * key_dim, key_dim)",
        "whole_rows(states, (slot * together + head) * key_dim, key_dim)",
    ),
    Bug(
        "a row's INT8 scale comes from its maximum, not its magnitude",
        "smollm2-135m --quantization w8a8",
        "pypto.amax(pypto.abs(x), -1, keepdim=True)",
        "pypto.amax(x, -1, keepdim=True)",
    ),
    Bug(
        "a window starts one key late at a page's edge",
        "window",
        "(position + 1 - window).max(0)",
        "(position + 2 - window).max(0)",
    ),
    Bug(
        "a window's ring has no room for a whole step",
        "window",
        "pages_for(window + _WAVE)",
        "pages_for(window + PAGE_SIZE)",
    ),
    Bug(
        "RoPE's table stops at 32,768 positions",
        "qwen3-0.6b",
        "rope_table(rope, step)[step.positions]",
        "rope_table(rope, step)[step.positions.clamp(max=32767)]",
    ),
]
LOADERS = [
    Bug(
        "FP8's scales are tiled along a row, not repeated",
        "v3.2",
        "band_scales.repeat_interleave(columns)",
        "band_scales.repeat(columns)",
    ),
    Bug(
        "FP4's nibbles are swapped",
        "v4",
        "nibbles[byte % 16], nibbles[byte // 16]",
        "nibbles[byte // 16], nibbles[byte % 16]",
    ),
    Bug(
        "keys and values are stacked in the wrong order",
        "smollm2-135m",
        '{"q_proj": query, "k_proj": kv, "v_proj": kv}',
        '{"q_proj": query, "v_proj": kv, "k_proj": kv}',
    ),
    Bug(
        "the heads' norms lack their offset of 1",
        "delta-net",
        "return norm_offset + torch.cat(",
        "return torch.cat(",
    ),
    Bug(
        "weights are truncated to INT8, not rounded",
        "smollm2-135m --quantization w8a8",
        "(rows / own_scales).round_()",
        "(rows / own_scales).trunc_()",
    ),
    Bug(
        "every rank adds the residual",
        "smollm2-135m --tensor-parallel-size 3",
        "torch.zeros_like(tensor) if self.index else tensor",
        "tensor",
    ),
]
CONFIGS = [
    Bug(
        "a window is one key too wide",
        "window",
        "return window if window and window < self.context_limit",
        "return window + 1 if window and window < self.context_limit",
    ),
    Bug(
        "YaRN's beta_fast has the wrong default",
        "yarn",
        "beta_fast: Positive = 32.0",
        "beta_fast: Positive = 16.0",
    ),
    Bug(
        "Llama 3's RoPE slows the middle frequencies by the wrong share",
        "llama3",
        "((high - turns) / (high - low))",
        "((high - turns) / high)",
    ),
    Bug(
        "the routing weights are normalised by default",
        "experts",
        "norm_topk_prob: bool = False decoder_sparse_step",
        "norm_topk_prob: bool = True\n    decoder_sparse_step",
    ),
    Bug(
        "YaRN's gain enters the softmax scale once, not twice",
        "v3.2",
        "gain**2 * (self.qk_nope_head_dim",
        "gain * (self.qk_nope_head_dim",
    ),
]
ENGINE = [
    Bug(
        "a page's key leaves out the pages before it",
        "smollm2-135m",
        "[*keys[-1:], own.tobytes()]",
        "[own.tobytes()]",
    ),
    Bug(
        "a page's key leaves out the next token, which the MTP layer cached",
        "v3.2 --speculative mtp",
        "self._lookahead = int(drafting)",
        "self._lookahead = 0",
    ),
    Bug(
        "a reused page still answers to its old prefix",
        "smollm2-135m",
        "del self._pages[self._keys.pop(page)]",
        "self._keys.pop(page)",
    ),
    Bug(
        "a shared page stays on the free list",
        "smollm2-135m",
        "self._free.pop(page, None)",
        "pass",
    ),
    Bug(
        "a prefix resumes from its first page's state",
        "delta-net",
        "self._snapshots.restore(keys[len(shared) - 1],",
        "self._snapshots.restore(keys[self._snapshots.longest(keys[:1]) - 1],",
    ),
    Bug(
        "a replayed step keeps the tables of its capture",
        "smollm2-135m",
        "entry.buffers.upload(trace.tables)",
        "pass",
    ),
    Bug(
        "a slot's cache rows pass through INT16",
        "smollm2-135m",
        "return self.table([slots])",
        "return self.table([[slot % 2**15 for slot in slots]])",
    ),
]
BUGS = [*KERNELS, *LOADERS, *CONFIGS, *ENGINE]


def patched(bug: Bug, packages: list[Path]) -> tuple[Path, str]:
    """The file that the bug is in, and its text with the bug."""
    pattern = re.compile(r"\s+".join(map(re.escape, bug.right.split())))
    files = (file for package in packages for file in package.rglob("*.py"))
    found = [(file, match) for file in files for match in pattern.finditer(file.read_text())]
    if len(found) != 1:
        raise LookupError(f"rewrite the bug {bug.what!r}: its text occurs {len(found)} times")
    file, match = found[0]
    return file, match.string[: match.start()] + bug.wrong + match.string[match.end() :]


def validated(model: str, folder: Path) -> tuple[int, str]:
    """The exit status and the verdict, with the source and the checkpoints that are in `folder`."""
    name, *options = model.split()
    if name in CHECKPOINTS and not (folder / name).exists():
        drafts = "mtp" if CHECKPOINTS[name].get("num_nextn_predict_layers") else None
        synthetic_checkpoint(folder / name, CHECKPOINTS[name], speculative=drafts)
    command = [sys.executable, "-m", "zoo_core", "run", name, "--validate", *options]
    # A .pyc can miss an edit that keeps a file's size and is made within the same second.
    env = {**os.environ, "PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    verdict = re.search("^(PASS|FAIL).*", done.stdout, re.MULTILINE)
    return done.returncode, verdict[0] if verdict else done.stderr.strip().rpartition("\n")[2]


def source_patches(numbers: list[int] | None = None) -> None:
    """A bug is caught if the status is 1. Each model must first pass with no bug."""
    bugs = {n: bug for n, bug in enumerate(BUGS, start=1) if not numbers or n in numbers}
    with scratch_dir() as folder:
        ignored = shutil.ignore_patterns("__pycache__")
        copies = [shutil.copytree(own, folder / own.name, ignore=ignored) for own in PACKAGES]
        patches = {number: patched(bug, copies) for number, bug in bugs.items()}
        for model in dict.fromkeys(bug.model for bug in bugs.values()):
            status, verdict = validated(model, folder)
            if status:
                sys.exit(f"{model} does not pass with no bug: {verdict}")
        caught = 0
        for number, (file, wrong) in patches.items():
            right = file.read_text()
            file.write_text(wrong)
            status, verdict = validated(bugs[number].model, folder)
            file.write_text(right)
            caught += (is_caught := status == 1 and verdict.startswith("FAIL"))
            outcome = "caught" if is_caught else "MISSED"
            print(f"{number}. {bugs[number].what}: {outcome}\n    {verdict}", flush=True)
    print(f"caught {caught} of {len(bugs)}")


if __name__ == "__main__":
    source_patches([*map(int, sys.argv[1:])])
