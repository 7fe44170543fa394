"""The plugin guide shows real code, and the API reference is current."""

import re
import runpy
from importlib import import_module
from pathlib import Path

import pytest

DOCS = Path(__file__).parent.parent / "docs"
API = runpy.run_path(DOCS / "make_api.py")


def test_the_guides_code_is_in_the_files_that_it_links_to():
    guide = (DOCS / "plugins.md").read_text()
    shown = re.findall(r"\]\((\S+)\)\n\n```(?:py|toml)\n(.*?)```", guide, re.DOTALL)
    assert len(shown) == len(re.findall(r"```(?:py|toml)\n", guide)) > 5
    for path, code in shown:
        assert code in (DOCS / path).read_text(), f"plugins.md no longer shows {path} as it is"


def test_the_api_reference_is_current():
    assert API["PAGE"].read_text() == API["page"](), "run python docs/make_api.py"


@pytest.mark.parametrize("module", API["public_modules"]())
def test_every_public_name_has_a_docstring(module):
    found = {name: API["find"](module, name) for name in import_module(module).__all__}
    current = {
        n: text for n, (*place, text) in found.items() if not API["is_released_only"](*place)
    }
    assert [name for name, text in current.items() if not text] == []
