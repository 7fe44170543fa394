"""The rules on imports that import-linter cannot express."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
CORE = sorted(ROOT.glob("zoo_core/**/*.py"))
PLUGINS = sorted(ROOT.glob("plugins/*/zoo_*/**/*.py"))


def matching(pattern, paths):
    assert paths
    return [path.relative_to(ROOT) for path in paths if re.search(pattern, path.read_text())]


def test_the_core_names_no_family():
    # "llama3" is a value of rope_type.
    assert matching(r"(?i)qwen|deepseek|smollm|llama(?!3)", CORE) == []


def test_only_ascend_touches_pyptos_private_names():
    others = [path for path in CORE + PLUGINS if "ascend" not in path.parts]
    assert matching(r"pypto_impl|pypto\._|frontend\.parser|kernel\._", others) == []
