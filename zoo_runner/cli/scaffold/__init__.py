"""`zoo new-plugin`: copy the template, with the plugin's name filled in."""

import re
import shutil
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from string import Template

from packaging.version import Version

from zoo_core.errors import ZooError

_NAME = re.compile(r"[a-z][a-z0-9]*(-[a-z0-9]+)*")
_LONGEST_NAME = 40
_OWN_PACKAGES = ("zoo_core", "zoo_ascend", "zoo_runner")
_TEMPLATE = Path(__file__).parent / "template"


def write_plugin(name: str, parent: Path) -> Path:
    name = name.removeprefix("zoo-").replace("_", "-")
    if not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise ZooError(
            f"{name!r} cannot name a plugin: use up to {_LONGEST_NAME} lower-case letters and "
            "digits, joined by single hyphens, and start with a letter"
        )
    folder, model_type = parent / f"zoo-{name}", name.replace("-", "_")
    core = Version(version("zoo-core"))
    words = {
        "name": name,
        "model_type": model_type,
        "package": f"zoo_{model_type}",
        "core_range": f">={core.major}.{core.minor},<{core.major}.{core.minor + 1}",
    }
    if words["package"] in _OWN_PACKAGES:
        raise ZooError(f"{words['package']} is one of zoo's own packages: choose another name")
    if not folder.exists() and find_spec(words["package"]):
        raise ZooError(f"zoo-{name} is already installed: choose another name")
    try:
        folder.mkdir()
    except FileExistsError as error:
        raise ZooError(f"{folder} already exists, and is left as it is") from error
    except OSError as error:
        raise ZooError(f"cannot make {folder}: {error.strerror}") from error
    try:
        for source in _TEMPLATE.rglob("*.in"):
            relative = str(source.relative_to(_TEMPLATE).with_suffix(""))
            target = folder / relative.replace("package", words["package"])
            target.parent.mkdir(exist_ok=True)
            target.write_text(Template(source.read_text("utf-8")).substitute(words), "utf-8")
    except OSError as error:
        shutil.rmtree(folder)
        raise ZooError(f"cannot write in {folder}: {error.strerror}") from error
    return folder
