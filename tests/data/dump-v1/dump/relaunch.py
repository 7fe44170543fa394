"""Launch the op that was wrong on its real inputs. Edit its source, and run this again."""

import sys
from pathlib import Path

from safetensors.torch import load_file

import zoo_core
from zoo_core.validation.dump import differences, read_dump

folder = Path(__file__).parent
kernel, arguments, options = read_dump(folder)
zoo_core.launch(kernel, *arguments.values(), platform="emu", checks=True, **options)
wrong = differences(arguments, load_file(folder / "expected.safetensors"))
print("\n".join(wrong) or "Every output agrees with the naive version.")
sys.exit(1 if wrong else 0)
