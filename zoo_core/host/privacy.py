"""Take whatever names a user or a machine out of text that will be made public."""

import getpass
import os
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path

_FOLDERS_OF_A_PATH = re.compile(r"(?<![\w.)])(?:~|\.{1,2})?/(?:[^\s/'\"(),:]+/)+")
_ADDRESS = re.compile(r"(?<![\w.])\d{1,3}(\.\d{1,3}){3}(?![\w]|\.\d)")
_PYPTO_OUTPUT = re.compile(r"output_\d{8}_\w+")  # it ends with the host's address, in hex


def anonymous(text: str) -> str:
    """Of each path only the last name is left."""
    # These are known, so they go whole even if they hold spaces.
    folders = {os.path.expanduser("~"), os.getcwd(), sys.prefix, str(Path(__file__).parents[2])}
    folders |= {os.environ.get(name, "") for name in ("ZOO_CACHE_DIR", "ASCEND_HOME_PATH")}
    for folder in sorted((f.rstrip("/") for f in folders if f.strip("/")), key=len, reverse=True):
        text = re.sub(rf"{re.escape(folder)}(?![\w.-])", "/<folder>", text)
    text = _PYPTO_OUTPUT.sub("output", _FOLDERS_OF_A_PATH.sub(".../", text))
    text = _ADDRESS.sub("<address>", text)
    host = socket.gethostname()
    names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?i)(?<![a-z0-9<]){re.escape(name)}(?![a-z0-9])", names[name], text)
    return text
