"""llguidance is optional: only a grammar needs it."""

import subprocess
import sys

import pytest
from support.chats import save_chat_tokenizer

SCRIPT = """
import sys
sys.modules["llguidance"] = None
import zoo_core, zoo_runner.serve.app

model = zoo_core.load(sys.argv[1])
print(len(model.generate([[1, 2]], max_tokens=1)))
try:
    chat = [{"role": "user", "content": "Hello"}]
    model.generate([chat], max_tokens=1, response_format={"type": "json_object"}, chat=True)
except zoo_core.ZooError as error:
    print(error)
"""


@pytest.mark.slow
def test_only_a_grammar_needs_llguidance(folder):
    save_chat_tokenizer(folder)
    out = subprocess.check_output([sys.executable, "-c", SCRIPT, folder], text=True)
    answers, error = out.splitlines()
    assert answers == "1"
    assert error.endswith("run pip install '.[grammar]'")
