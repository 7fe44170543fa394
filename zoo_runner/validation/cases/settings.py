"""A validation's options, as the user gave them."""

from dataclasses import dataclass
from pathlib import Path

from zoo_core.errors import ZooError
from zoo_core.host.arguments import checked_seed, whole_number
from zoo_runner.execution.build import Build
from zoo_runner.validation.cases.plan import TWINS, W8A8

# With any of these, the user has chosen what runs.
_CHOICES = ("layers", "batch", "prompt_len", "decode_steps", "save_data", "golden_data")


@dataclass(frozen=True)
class BatchShape:
    batch: int
    prompt_len: int
    decode_steps: int


@dataclass(frozen=True)
class Settings:
    build: Build
    layers: int | None = None
    batch: int | None = None
    prompt_len: int | None = None
    decode_steps: int | None = None
    seed: int = 0
    only: str | None = None
    save_data: Path | None = None
    golden_data: Path | None = None
    twin: str | None = None
    dump: Path | None = None

    def __post_init__(self) -> None:
        checked_seed(self.seed)
        if self.save_data and self.golden_data:
            raise ZooError("--save-data runs the reference and --golden-data replaces it: give one")
        if self.twin not in (None, *TWINS):
            raise ZooError(
                f"unknown twin run {self.twin!r}: choose from {', '.join(map(str, TWINS))}"
            )
        if self.twin == W8A8.twin and not self.build.quantization:
            raise ZooError("--twin w8a8 goes with --quantization w8a8")
        if self.twin and self._given:
            flag = self._given[0].replace("_", "-")
            raise ZooError(f"the twin chooses its own sizes and data, so --twin takes no --{flag}")

    @property
    def _given(self) -> list[str]:
        return [name for name in _CHOICES if getattr(self, name) is not None]

    @property
    def is_default(self) -> bool:
        """Whether the choice of what to run is ours, so that it must cover everything."""
        return not (self._given or self.twin) and self.only is None

    def batch_shape(self, usual: BatchShape, context_limit: int) -> BatchShape:
        def chosen(name: str, default: int, least: int, most: int | None = None) -> int:
            value = getattr(self, name)
            return default if value is None else whole_number(name, value, least, most)

        batch = chosen("batch", usual.batch, 1, 2**16)
        steps = chosen("decode_steps", usual.decode_steps, 0)
        longest = chosen("prompt_len", max(1, min(usual.prompt_len, context_limit - steps)), 1)
        if longest + steps > context_limit:
            raise ZooError(
                f"a prompt of {longest} tokens and {steps} decode steps "
                f"pass the model's context limit of {context_limit}"
            )
        return BatchShape(batch, longest, steps)
