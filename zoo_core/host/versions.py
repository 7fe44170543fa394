"""The installed CANN, PyPTO, torch and torch-npu, and whether they go together.

It imports none of them, since a wrong pairing can make that fail.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, distributions, version
from importlib.util import find_spec
from pathlib import Path

from packaging.version import Version

UNKNOWN = "unknown version"


@dataclass(frozen=True)
class Pairing:
    pypto: str
    torch_npu: str
    """The release that `make card` installs."""
    ranges: tuple[tuple[str, str], ...]
    """The releases of torch-npu from each first version up to, but not including, each second."""

    def allows(self, torch_npu: str) -> bool:
        found = Version(torch_npu)
        within = any(Version(first) <= found < Version(end) for first, end in self.ranges)
        return within and not found.is_prerelease


# From torch-npu's COMPATIBILITY.md, and its later wheels' descriptions. A post-release is for the
# same CANN as the one before it, unless they say otherwise.
PAIRINGS = {
    "9.0": Pairing(
        "0.2.0", "2.9.0.post2", (("2.9.0.post2", "2.9.0.post6"), ("2.10.0", "2.10.0.post4"))
    ),
    "9.1": Pairing("0.2.1", "2.12.0", (("2.9.0.post6", "2.9.1"), ("2.10.0.post4", "2.15"))),
}


def package_version(name: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(name)
    return None


def package_folder(name: str) -> Path | None:
    """Of the copy that an import finds."""
    found = find_spec(name)
    return Path(found.origin).parent if found and found.origin else None


def pypto_version() -> str | None:
    """Of the copy that an import finds: CANN puts its own ahead of the one that pip installed."""
    if not (folder := package_folder("pypto")):
        return None
    beside = distributions(name="pypto", path=[str(folder.parent)])
    return next((found.version for found in beside), UNKNOWN)


def cann_version() -> str | None:
    if not (home := os.environ.get("ASCEND_HOME_PATH")):
        return None
    for pattern in ("*/ascend_toolkit_install.info", "*/version.info", "version.cfg"):
        for file in sorted(Path(home).glob(pattern)):
            with suppress(OSError):
                if found := re.search(r"(?i)version=(\S+)", file.read_text(errors="replace")):
                    return found[1]
    return f"{UNKNOWN}, in {home}"


def _torch_is_for_cuda() -> bool:
    """PyPI's has no "+cu" in the version that pip knows."""
    with suppress(OSError):
        if folder := package_folder("torch"):
            return bool(re.search(r"(?m)^cuda\b.*= *['\"]", (folder / "version.py").read_text()))
    return False


def pairing_problems() -> list[str]:
    """Each with its fix. There are none on a machine that has neither CANN nor torch-npu."""
    cann, torch_npu = cann_version(), package_version("torch-npu")
    return [*_torch_problems(cann, torch_npu), *_cann_problems(cann, torch_npu)]


def _torch_problems(cann: str | None, torch_npu: str | None) -> Iterator[str]:
    torch = package_version("torch")
    if not torch or not (cann or torch_npu):
        return
    wanted = _release(torch_npu or torch)
    install = f"pip install torch=={wanted}+cpu --index-url https://download.pytorch.org/whl/cpu"
    if wanted != _release(torch):
        yield f"torch-npu {torch_npu} needs torch {wanted}, not {torch}. Run: {install}"
    elif _torch_is_for_cuda():
        yield f"torch {torch} is a CUDA build, and torch-npu needs the CPU build. Run: {install}"


def _cann_problems(cann: str | None, torch_npu: str | None) -> Iterator[str]:
    if not cann:
        if torch_npu:
            yield "torch-npu needs CANN, and ASCEND_HOME_PATH is not set. Source CANN's set_env.sh."
        return
    series = ".".join(cann.split(".")[:2])
    if not (pairing := PAIRINGS.get(series)):
        yield f"zoo knows the pairings of CANN {' and '.join(PAIRINGS)}, and this is CANN {cann}."
        return
    if (pypto := pypto_version()) not in (pairing.pypto, UNKNOWN):
        yield (
            f"CANN {cann} goes with PyPTO {pairing.pypto}, not {pypto or 'none'} "
            f"({package_folder('pypto')}). CANN 9.1's set_env.sh puts its own on PYTHONPATH."
        )
    if not (torch_npu and pairing.allows(torch_npu)):
        found = f"{torch_npu} is not listed for it" if torch_npu else "it is not installed"
        yield (
            f"CANN {cann} goes with torch-npu {pairing.torch_npu}, and {found}. "
            f"Run: make card CANN={series}"
        )


def _release(text: str) -> str:
    """2.9.0 for 2.9.0.post2, 2.9.0rc1 and 2.9.0+cpu."""
    return re.split(r"\.?[^\d.]", text)[0]
