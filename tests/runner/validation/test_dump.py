"""`--dump` folders relaunch their op, from any working folder."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.bugs import plant
from support.variants import save_variant

import zoo_core

STORED = Path(__file__).parents[2] / "data" / "dump-v1"
SMALL = {"batch": 1, "prompt_len": 5, "decode_steps": 0, "only": "0:mlp"}


def test_a_dump_of_3ff4247_relaunches_by_its_own_script(tmp_path):
    """It names its override as that was typed, in the folder above the dump."""
    stored = shutil.copytree(STORED, tmp_path / "stored")
    command = [sys.executable, stored / "dump" / "relaunch.py"]
    wrong = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (wrong.returncode, wrong.stdout) == (1, "out is wrong in rows 0 to 1, columns 0 to 31\n")
    (stored / "variant.py").write_text((STORED / "variant.py").read_text().replace("3.0", "1.0"))
    assert zoo_core.relaunch(stored / "dump") == []


def test_a_dump_relaunches_the_op_as_its_source_is_now(tiny, monkeypatch, tmp_path, capsys):
    def relaunched():
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(tmp_path / "dump/relaunch.py")
        return ended.value.code, capsys.readouterr().out

    with monkeypatch.context() as patch:
        plant(patch, tmp_path, "zoo_core.ops.activations:gated", "(gate) * up", "(gate) * up * 1.5")
        assert zoo_core.validate(tiny, **SMALL, dump=tmp_path / "dump").wrong_op.rows == [0, 1]
        assert relaunched() == (1, "out is wrong in rows 0 to 1, columns 0 to 159\n")
    assert relaunched() == (0, "Every output agrees with the naive version.\n")


def test_a_dump_finds_its_override_from_another_folder(tiny, monkeypatch, tmp_path):
    (work := tmp_path / "work").mkdir()
    save_variant(work / "mine.py", gain=3.0)
    monkeypatch.chdir(work)
    zoo_core.validate(tiny, **SMALL, override="swiglu=mine.py:swiglu", dump=tmp_path / "dump")
    monkeypatch.chdir(tiny)
    assert zoo_core.relaunch(tmp_path / "dump") == ["out is wrong in rows 0 to 1, columns 0 to 159"]
