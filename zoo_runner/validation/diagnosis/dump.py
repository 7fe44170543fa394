"""`--dump`: the wrong op's arguments and outputs, with a script that launches it on them again."""

import json
from collections.abc import Iterable
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from zoo_ascend.platforms import Emu
from zoo_core.discovery.registry import Registry
from zoo_core.errors import ZooError, first_line
from zoo_core.plugin.kernel import Kernel
from zoo_runner.checkpoint.files import read_json
from zoo_runner.execution.build import Build
from zoo_runner.execution.kernels import overrides_of, with_overrides
from zoo_runner.execution.network import Network
from zoo_runner.execution.tiles import retiled, tiling_of
from zoo_runner.validation.diagnosis.inspection import Finding
from zoo_runner.validation.judging.naive import difference
from zoo_runner.validation.report import WrongOp

FORMAT_VERSION = 1


def write_dump(folder: Path, finding: Finding, network: Network) -> None:
    call = finding.call
    names = [parameter.name for parameter in call.signature.tensors]
    launch = {
        "format_version": FORMAT_VERSION,
        "plugin": network.plugin.distribution,
        "overrides": [_located(text, [Path.cwd()]) for text in overrides_of(network.plugin)],
        "config": dict(network.spec.config),
        "build": asdict(network.build),
        "kernel": finding.op.kernel,
        "tiling": tiling_of(call.kernel),
        "arguments": names,
        "options": dict(call.options),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "launch.json").write_text(json.dumps(launch, indent=2))
        save_file(dict(zip(names, call.tensors, strict=True)), folder / "inputs.safetensors")
        save_file(finding.expected, folder / "expected.safetensors")
        save_file(finding.actual, folder / "actual.safetensors")
        (folder / "relaunch.py").write_bytes((files(__package__) / "relaunch.py.in").read_bytes())
    except (OSError, SafetensorError) as error:
        raise ZooError(f"cannot write to {folder}: {first_line(error)}") from error


def read_dump(folder: Path) -> tuple[Kernel, dict[str, Tensor], dict[str, Any]]:
    """The kernel as its source is now, its arguments in order, and its options."""
    launch = read_json(folder / "launch.json")
    if launch.get("format_version") != FORMAT_VERSION:
        raise ZooError(f"{folder} was written by a newer zoo: upgrade zoo")
    plugin = Registry().only(launch["plugin"]).serving(launch["config"]["model_type"])
    built = launch["config"], Build(**launch["build"]), Emu()
    kernels = Network(plugin, *built).launch.kernels
    # An earlier release stored an override's file as it was typed.
    overrides = [
        _located(text, [Path.cwd(), *folder.absolute().parents]) for text in launch["overrides"]
    ]
    kernels = Network(with_overrides(plugin, overrides, kernels), *built).launch.kernels
    inputs = load_file(folder / "inputs.safetensors")
    arguments = {name: inputs[name].clone() for name in launch["arguments"]}
    return (
        retiled(kernels[launch["kernel"]], launch.get("tiling", {})),
        arguments,
        launch["options"],
    )


def _located(override: str, folders: Iterable[Path]) -> str:
    """The override with its file's whole path, in the first of the folders that has the file."""
    target, _, place = override.partition("=")
    file, _, name = place.rpartition(":")
    paths = (folder / Path(file).expanduser() for folder in folders)
    return f"{target}={next(filter(Path.is_file, paths), file)}:{name}"


def relaunch_dump(folder: Path) -> list[str]:
    kernel, arguments, options = read_dump(folder)
    Emu().launch(kernel, *arguments.values(), checks=True, **options)
    return differences(arguments, load_file(folder / "expected.safetensors"))


def differences(arguments: dict[str, Tensor], expected: dict[str, Tensor]) -> list[str]:
    """A sentence for each output that is still wrong."""
    found = {name: difference(arguments[name], right) for name, right in expected.items()}
    return [WrongOp("", "", n, d.rows, d.columns).where for n, d in found.items() if d.rows]
