"""The examples in the docs, run as a reader would: each in a new process, from an empty cache."""

import os
import re
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
NEED_THEIR_OWN_VENV = ["plugins.md"]  # it installs a plugin
# Commands of `console` blocks that need what this machine or this page does not have.
_CANNOT_RUN = re.compile(
    r"^(make|pip|torchrun|lm_eval) "  # a card, other hosts, or an install
    r"|&$"  # the server for lm_eval, which has a test of its own
    r"|-m pytest tests|silu.py$"  # the reader's own files
)


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, text) for language, text in found if language in languages]


def examples(page, consoles=True):
    """Its `sh` and `python` blocks, and the commands of its `console` blocks."""
    for language, text in blocks(page, "sh", "python", *["console"] * consoles):
        if language != "console":
            yield language, text
            continue
        for command in re.findall(r"^\$ (.*)", text.replace("\\\n", ""), re.MULTILINE):
            if not _CANNOT_RUN.search(command):
                yield "sh", command


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_page(name, folder, programs, consoles=True):
    """Returns what the page's examples print, run in order with `programs` first on the PATH."""
    env = {**os.environ, "PATH": f"{programs}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    env["OMP_NUM_THREADS"] = "1"
    env["ZOO_CACHE_DIR"] = str(folder / "cache")
    printed = ""
    for language, text in examples(ROOT / "docs" / name, consoles):
        script = folder / f"example.{language}"
        script.write_text(text.replace("8000", str(free_port())))
        command = ["bash", "-eu", script] if language == "sh" else ["python", script]
        with (folder / "printed").open("w+") as log:
            process = subprocess.Popen(
                command, cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True
            )
            try:
                status = process.wait()
            finally:
                with suppress(ProcessLookupError):  # a server that a failed example left
                    os.killpg(process.pid, signal.SIGKILL)
        printed += (folder / "printed").read_text()
        assert status == 0, text + printed
    return printed
