"""The small DeepSeek configs of the plugins' own tests."""

import json
from pathlib import Path

PLUGINS = Path(__file__).parents[2] / "plugins"
TINY_V32 = json.loads((PLUGINS / "deepseek_v3_2/tests/tiny.json").read_text())
TINY_V4 = json.loads((PLUGINS / "deepseek_v4/tests/tiny.json").read_text())
