"""What `outside.py` runs under `zoo exec`: cann-bench's PyPTO SwiGLU on the small cases.

cann-bench's own harness needs a card's profiler, so this compares with its golden function.
"""

import csv
import json
import math
import runpy
import sys
from importlib import import_module
from pathlib import Path

import torch


def main(tree: Path) -> None:
    sys.path.insert(0, str(tree / "examples/pypto_example"))
    swi_glu = import_module("cann_bench").swi_glu

    task = tree / "tasks/level1/swi_glu"
    golden = runpy.run_path(str(task / "golden.py"))["swi_glu"]
    with (task / "cases.csv").open(encoding="utf-8") as file:
        cases = [row for row in csv.DictReader(file) if row["note"].startswith("S-")]
    failed = []
    torch.manual_seed(0)
    for case in cases:
        x, options = values_of(case), json.loads(case["attrs"])
        try:
            result = swi_glu(x.to("npu"), **options).cpu()
            torch.testing.assert_close(result, golden(x, **options), equal_nan=True)
        except Exception as error:
            failed.append(f"case {case['case_id']}: {' '.join(str(error).split())}")
    print(f"{len(cases) - len(failed)} of {len(cases)} cases pass", *failed, sep="; ")
    sys.exit(bool(failed))


def values_of(case: dict[str, str]) -> torch.Tensor:
    """Uniform in the case's range. Where an end is infinite or NaN, a tenth of them are that."""
    (shape,), (dtype,) = json.loads(case["input_shape"]), json.loads(case["dtype"])
    low, high = map(float, json.loads(case["value_range"]))
    x = torch.rand(shape)
    if math.isfinite(low) and math.isfinite(high):
        x = low + (high - low) * x
    else:
        x = torch.where(x < 0.05, low, torch.where(x > 0.95, high, torch.randn(shape)))
    return x.to(getattr(torch, dtype))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
