"""transformers looks for torch-npu as it is imported, so these need a process that is new."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

SCRIPT = """
import sys, torch, torch_npu
assert "transformers" not in sys.modules
from transformers import AutoModelForCausalLM
from transformers.utils import is_torch_npu_available

assert is_torch_npu_available()
model, ids = AutoModelForCausalLM.from_pretrained(sys.argv[1]), torch.tensor([[1, 2, 3]])
expected = model.generate(ids, max_new_tokens=3, do_sample=False)
ours = model.to("npu").generate(ids.npu(), max_new_tokens=3, do_sample=False)
print(ours.device, ours.tolist() == expected.tolist())
torch_npu.npu_fusion_attention()
"""


def zoo_exec(tmp_path, *arguments):
    command = [sys.executable, "-m", "zoo_core", "exec", *arguments]
    env = os.environ | {"ZOO_CACHE_DIR": str(tmp_path / "empty cache")}
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_a_script_runs_a_transformers_model_on_the_card(tiny, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    result = zoo_exec(tmp_path, script, tiny)
    assert result.stdout == "npu:0 True\n", result.stderr
    assert "cannot run torch_npu.npu_fusion_attention" in result.stderr


def test_a_validation_on_the_stand_in_starts_its_reference(tiny, tmp_path):
    options = ["--validate", "--layers", "1", "--only", "0:mlp", "--platform", "npu"]
    result = zoo_exec(tmp_path, "-m", "zoo_core", "run", tiny, *options)
    assert (result.returncode, "PASS" in result.stdout) == (0, True), result.stderr
