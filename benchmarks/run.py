"""Reproduce the figures in docs/. Usage: python benchmarks/run.py [NAME ...], by default all."""

import os
import sys
from pkgutil import resolve_name

BENCHMARKS = {
    "silicon": "silicon:calibration",
    "held_out": "silicon:held_out",
    "deployments": "deployments:decode",
    "sweep": "deployments:sweep",
    "vendor": "deployments:against_the_vendor",
    "prefill": "deployments:prefill",
    "new_families": "deployments:new_families",
    "peers": "peers:against_the_makers",
    "profile": "waiting:whole_models",
    "edit": "waiting:in_a_model",
    "report": "waiting:in_a_script",
    "emulator": "emulator:against_transformers",
    "sim": "emulator:against_sim",
    "serving": "serving:serving",
    "isolation": "isolation:isolation",
    "replay": "serving:replay",
    "sampling": "serving:sampling",
    "state_prefixes": "serving:state_prefixes",
    "loading": "loading:many_tensors",
    "races": "races:listed_models",
    "w8a8": "w8a8:loss",
    "limits": "calibrate:limits",
    "validation": "validation:named_models",
    "mutants": "validation:mutants",
    "bugs": "bugs:source_patches",
    "memory": "validation:large_checkpoints",
}

if __name__ == "__main__":
    # As the zoo command does, before torch loads.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if unknown := set(sys.argv[1:]) - BENCHMARKS.keys():
        sys.exit(f"unknown benchmark {unknown.pop()!r}: choose from {', '.join(BENCHMARKS)}")
    for name in sys.argv[1:] or BENCHMARKS:
        print(f"== {name}", flush=True)
        resolve_name(BENCHMARKS[name])()
