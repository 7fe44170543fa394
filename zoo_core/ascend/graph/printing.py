"""Keep the conditions and scalars of `pass_verify_print` and `pass_verify_save` in a trace."""

import json
from collections.abc import Sequence
from typing import Any

from pypto import pypto_impl


def annotate_prints() -> None:
    """Before tracing. `program.json` keeps only these ops' text, so the rest goes into that."""
    print_if, to_file = pypto_impl.PrintIf, pypto_impl.ToFile

    def noted(text: str, condition: Any, scalars: Sequence[Any]) -> str:
        dumped = [scalar.Dump() for scalar in scalars]
        return json.dumps({"text": text, "condition": condition.Dump(), "scalars": dumped})

    def print_noting(condition: Any, text: str, tensors: Any, scalars: Any) -> None:
        print_if(condition, noted(text, condition, scalars), tensors, scalars)

    def save_noting(tensor: Any, name: str, scalars: Any, condition: Any) -> None:
        to_file(tensor, noted(name, condition, scalars), scalars, condition)

    pypto_impl.PrintIf, pypto_impl.ToFile = print_noting, save_noting
