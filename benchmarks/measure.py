"""Wall time and peak memory of a `zoo` command, from an empty cache.

Usage: python benchmarks/measure.py run qwen3-14b --validate
"""

import os
import resource
import subprocess
import sys
import tempfile
import time

from zoo_core.cache import cache_dir


def main(arguments: list[str]) -> int:
    with tempfile.TemporaryDirectory(dir=cache_dir("scratch")) as cache:
        started = time.perf_counter()
        command = [sys.executable, "-m", "zoo_core", *arguments]
        status = subprocess.call(command, env={**os.environ, "ZOO_CACHE_DIR": cache})
        seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"exit status {status}, {seconds:.0f} s, peak resident memory {peak / 1e9:.1f} GB")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
