"""Describe zoo as its users' programs see it, using nothing private.

Each file in tests/data/released is this script's output under that commit's Python:
    python tests/support/surface.py RELEASED_CHECKOUT > tests/data/released/COMMIT.json
"""

import ast
import inspect
import io
import json
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules, resolve_name
from typing import get_args
from unittest import mock

import httpx2
import pypto
import torch
import typer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import zoo_core
import zoo_core.ops
from zoo_core import hookspecs
from zoo_core.testing import synthetic_checkpoint
from zoo_runner import cli

_PACKAGES = ("plugin", "layers", "ops", "reference", "testing")
PUBLIC = ["zoo_core", *(f"zoo_core.{name}" for name in _PACKAGES)]
PUBLIC += [module.name for module in iter_modules(zoo_core.ops.__path__, "zoo_core.ops.")]
CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 256,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_theta": 1000000,
    "max_position_embeddings": 1024,
}
SIZES = {"batch": 2, "prompt_len": 5, "decode_steps": 1}
QUICK_COMMANDS = [
    "list",
    "plugins",
    "info MODEL",
    "run MODEL --validate --batch 2 --prompt-len 5 --decode-steps 1",
    "run MODEL --prompt Hi --max-tokens 2",
]
SLOW_COMMANDS = [
    "doctor",
    "run MODEL --compile-only",
    "profile MODEL",
    "profile MODEL --sweep --batch 2",
    "mutate MODEL --count 2",
    "tune MODEL --kernel o_proj --output FILE",
    "exec -m zoo_core doctor --card --report FILE",
]
_KEYED_BY_DATA = {"kernels", "layers", "versions", "top_logprobs"}
_SAMPLING = {
    "max_tokens": 2,
    "temperature": 0,
    "top_p": 1,
    "top_k": 0,
    "seed": 1,
    "stop": ["never"],
    "ignore_eos": True,
    "user": "someone",
}
_COMPLETION = {"prompt": "Hi", "logprobs": 1, **_SAMPLING}
_CHAT = {
    "messages": [{"role": "user", "content": "Hi"}],
    "max_completion_tokens": 2,
    "logprobs": True,
    "top_logprobs": 1,
    **_SAMPLING,
}
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def parameters(function):
    """As they are written, without annotations. A default that is no literal is `...`."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None

    def bare(p):
        literal = p.default is p.empty or isinstance(p.default, int | float | str | None)
        return p.replace(annotation=p.empty, default=p.default if literal else ...)

    listed = [bare(p) for p in signature.parameters.values()]
    return str(inspect.Signature(listed)).replace("=Ellipsis", "=...")


def members(kind):
    """Public methods with their parameters, and public attributes with None."""
    found = {}
    for base in reversed(kind.__mro__):
        if base.__module__.startswith("zoo_"):
            for name in (*vars(base), *inspect.get_annotations(base)):
                if not name.startswith("_") or name == "__call__":
                    value = getattr(kind, name, None)
                    found[name] = parameters(value) if inspect.isroutine(value) else None
    skipped = ("model_config", "model_post_init", "pytest_", "test_")
    return {name: value for name, value in found.items() if not name.startswith(skipped)}


def described(path):
    """`module:name` and each of its members, with their parameters."""
    value = resolve_name(path)
    if not inspect.isclass(value):
        return {path: parameters(value) if inspect.isfunction(value) else None}
    # A config takes keywords alone, and those are among its members.
    keywords_only = getattr(value, "_is_protocol", False) or hasattr(value, "model_fields")
    own = {path: None if keywords_only else parameters(value)}
    return own | {f"{path}.{name}": signature for name, signature in members(value).items()}


def public_names():
    exported = {module: getattr(import_module(module), "__all__", ()) for module in PUBLIC}
    return [f"{module}:{name}" for module, names in exported.items() for name in names]


def names_imported_from_ops(checkout):
    files = [*checkout.glob("plugins/*/zoo_*/**/*.py"), *checkout.glob("zoo_core/**/*.py.in")]
    return sorted(
        {
            f"{node.module}:{alias.name}"
            for file in files
            for node in ast.walk(ast.parse(file.read_text().replace("$", "")))
            if isinstance(node, ast.ImportFrom) and node.module.startswith("zoo_core.ops.")
            for alias in node.names
        }
    )


def hooks():
    specs = {n: f for n, f in vars(hookspecs).items() if hasattr(f, "zoo_spec")}
    return {name: list(inspect.signature(spec).parameters) for name, spec in specs.items()}


def flags():
    group = typer.main.get_command(cli.app)
    return {
        f"{command} {flag}": {
            "required": p.required,
            "default": p.default,
            "envvar": p.envvar,
            "choices": [c for c in get_args(p.type_descriptor.annotation) if isinstance(c, str)],
        }
        for command, found in {"zoo": group, **group.commands}.items()
        for p in found.params
        for flag in (*p.opts, *p.secondary_opts)
    }


def checkpoint(folder):
    synthetic_checkpoint(folder, CONFIG)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    return folder


@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.SIM})
def doubled(x: pypto.Tensor([16, 64], pypto.DT_FP32), y: pypto.Tensor([16, 64], pypto.DT_FP32)):
    pypto.set_vec_tile_shapes(16, 64)
    y[:] = x * 2.0


def returned_objects(folder):
    model = zoo_core.load(folder, platform="emu")
    (completion,) = model.generate([[3, 4]], 1, logprobs=1)
    report = zoo_core.validate("qwen3-0.6b", folder, "emu", layers=1, **SIZES)
    tensors = torch.zeros(16, 64), torch.zeros(16, 64)
    objects = {
        "model": model,
        "completion": completion,
        "logprobs": completion.logprobs[0],
        "report": report,
        "check": report.checks[0],
        "inputs": report.inputs,
        "coverage": report.coverage,
        "compiled": zoo_core.compile(doubled, *tensors),
        "profile": zoo_core.profile(doubled, *tensors),
    }
    return {
        f"{label}.{name}": signature
        for label, value in objects.items()
        for name, signature in members(type(value)).items()
    }


def fields(value, path=""):
    """The path of every field in a JSON value."""
    if isinstance(value, list):
        by_data = path.endswith("top_logprobs") and "content" not in path
        return set() if by_data else {f for item in value for f in fields(item, f"{path}[]")}
    if not isinstance(value, dict) or path.rpartition(".")[2] in _KEYED_BY_DATA:
        return set()
    return {f for k, v in value.items() for f in (f"{path}.{k}", *fields(v, f"{path}.{k}"))}


def _zoo(arguments, handlers):
    with (
        mock.patch("sys.argv", ["zoo", *arguments]),
        mock.patch("signal.signal", handlers.__setitem__),
        suppress(SystemExit),
    ):
        cli.main()


def json_fields(command, folder):
    places = {"MODEL": str(folder), "FILE": str(folder / f"{command.split()[0]}-output.json")}
    arguments = [places.get(word, word) for word in command.split()]
    if arguments[0] == "exec":  # the stand-in card cannot be taken out of a process again
        command = [sys.executable, "-P", "-m", "zoo_core", *arguments, "--json"]
        return sorted(fields(json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)))
    with redirect_stdout(io.StringIO()) as printed:
        _zoo([*arguments, "--json"], {})
    return sorted(fields(json.loads(printed.getvalue())))


@contextmanager
def _served(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    handlers, arguments = {}, ["serve", str(folder), "--port", str(port), "--cache-tokens", "256"]
    thread = threading.Thread(target=_zoo, args=(arguments, handlers), daemon=True)
    with redirect_stdout(io.StringIO()) as printed:
        thread.start()
        while thread.is_alive() and not printed.getvalue():
            time.sleep(0.05)
    try:
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client:
            yield client
    finally:
        handlers[signal.SIGINT]()
        thread.join()


def routes(folder):
    """The status and the fields of each route's answer."""
    with _served(folder) as client:
        name = client.get("/v1/models").json()["data"][0]["id"]
        answers = {
            "/health": client.get("/health"),
            "/v1/models": client.get("/v1/models"),
            "/v1/models/NAME": client.get(f"/v1/models/{name}"),
            "an error": client.post("/v1/completions", json={"prompt": ""}),
        }
        for route, body in (("/v1/completions", _COMPLETION), ("/v1/chat/completions", _CHAT)):
            answers[route] = client.post(route, json={"model": name, **body})
            answers[f"{route}, streamed"] = client.post(route, json=body | _STREAMED)
        metrics = client.get("/metrics").text

    def parsed(answer):
        events = re.findall(r"^data: (\{.*)", answer.text, re.MULTILINE)
        return [json.loads(event) for event in events] or answer.json()

    found = {r: [f"status {a.status_code}", *sorted(fields(parsed(a)))] for r, a in answers.items()}
    return found | {
        "/metrics": re.findall(r"^# TYPE (\S+(?<!_created) \S+)", metrics, re.MULTILINE)
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tiny = checkpoint(Path(scratch))
        paths = [*public_names(), *names_imported_from_ops(Path(sys.argv[1]))]
        surface = {
            "public": public_names(),
            "names": {name: found for path in paths for name, found in described(path).items()},
            "returned": returned_objects(tiny),
            "hooks": hooks(),
            "flags": flags(),
            "json": {c: json_fields(c, tiny) for c in (*QUICK_COMMANDS, *SLOW_COMMANDS)},
            "routes": routes(tiny),
        }
    print(json.dumps(surface, indent=1))
