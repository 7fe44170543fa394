"""The examples in docs/. `sh` and `python` blocks are run; `console` blocks are only parsed."""

import os
import re
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent
NEED_THEIR_OWN_VENV = ["plugins.md"]  # it installs a plugin


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, text) for language, text in found if language in languages]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def run_page(name, folder, programs):
    """Returns what the page's examples print, run in order with `programs` first on the PATH."""
    env = {**os.environ, "PATH": f"{programs}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    env["OMP_NUM_THREADS"] = "1"
    printed = ""
    for language, text in blocks(ROOT / "docs" / name, "sh", "python"):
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
