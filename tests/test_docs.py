import re
import shlex
import sys
from pathlib import Path

import pytest
import typer
from support.pages import NEED_THEIR_OWN_VENV, ROOT, blocks, examples, run_page

from zoo_runner.cli.commands import app

DOCS = sorted(ROOT.glob("docs/*.md"))
PAGES = [ROOT / "README.md", *DOCS, *sorted(ROOT.glob("plugins/*/README.md"))]
COMMANDS = typer.main.get_command(app).commands
PRINTED = {
    "usage.md": "Paris",
    "validation.md": "PASS for 0:mlp alone",
    "kernels.md": "Simulated times on a 910B",
    "platforms.md": "zoo.rms_norm.default is right",
    "races.md": "read after write doubled [0:1, 0:64]",
    "performance.md": "Not measured on hardware",
    "serving.md": '"finish_reason":"length"',
}


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", PRINTED)
def test_a_pages_examples_run(name, tmp_path):
    assert PRINTED[name] in run_page(name, tmp_path, Path(sys.executable).parent)


def test_no_page_of_examples_is_left_out():
    with_examples = {page.name for page in DOCS if any(examples(page))}
    assert with_examples == {*PRINTED, *NEED_THEIR_OWN_VENV}


def test_every_command_parses():
    text = "".join(text for page in PAGES for _, text in blocks(page, "sh", "console"))
    commands = re.findall(r"(?:^zoo|^\$ zoo|-m zoo_core) ([^|>&\n]+)", text, re.MULTILINE)
    assert len(commands) > 20
    for name, *arguments in (shlex.split(command, comments=True) for command in commands):
        COMMANDS[name].make_context(name, arguments)


def test_every_option_is_documented():
    text = "".join(page.read_text() for page in DOCS)
    options = {flag for command in COMMANDS.values() for p in command.params for flag in p.opts}
    documented = set(re.findall(r"--[\w-]+", text))
    assert {flag for flag in options if flag.startswith("--")} - documented == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
