"""Where kernels run: `npu`, `emu` or `sim`."""

from zoo_ascend.emu import Emu
from zoo_ascend.npu import STAND_IN, Npu, missing_for_npu, stand_in
from zoo_ascend.platform import Platform
from zoo_ascend.sim import Sim
from zoo_ascend.stand_in import install as install_stand_in
from zoo_core.errors import ZooError

__all__ = ["Emu", "Npu", "Platform", "Sim", "select_platform"]


def select_platform(name: str = "auto", device: int | None = None) -> Platform:
    if name == STAND_IN:  # a rank's process, which takes the name of the first rank's platform
        if not stand_in():
            install_stand_in()
        name = "npu"
    if name not in ("auto", "npu", "emu", "sim"):
        raise ZooError(f"unknown platform {name!r}: choose auto, npu, emu or sim")
    if name == "npu" or (name == "auto" and (device is not None or not missing_for_npu())):
        return Npu(device or 0)
    if device is not None:
        raise ZooError(f"a device number selects an Ascend card, and platform {name} uses none")
    return Sim() if name == "sim" else Emu()
