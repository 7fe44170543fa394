"""Tensors on the device "npu". Each wraps a host tensor, on which torch's own ops do the work."""

import threading
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map_only

from zoo_ascend.platform import poison
from zoo_ascend.stand_in.differences import as_on_a_card
from zoo_ascend.stand_in.old_torch import set_up_on_torch_2_9
from zoo_ascend.stand_in.stream import STREAM
from zoo_core.errors import ZooError

ND_FORMAT = 2
DEVICES = 8

aten: Any = torch.ops.aten
_BITS = {torch.float16: torch.int16, torch.bfloat16: torch.int16, torch.float32: torch.int32}
_UNINITIALISED = (
    *(aten.empty, aten.empty_strided, aten.empty_like),
    *(aten.new_empty, aten.new_empty_strided),
)
# Every other way to make a tensor starts from `empty`. These would then resize it.
_FACTORIES = (aten.arange, aten.eye, aten.linspace, aten.logspace, aten.randperm)
_TAKE_HOST_TENSORS = (aten.copy_, aten.index, aten.index_put, aten.index_put_)
_WAIT_FOR_A_SIZE = (aten.nonzero, aten.masked_select, aten._unique2)
_libraries: list[torch.library.Library] = []  # a registration lasts as long as its library


class _Current(threading.local):
    index = 0


CURRENT = _Current()


def device_index(device: int | str | torch.device | None) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    if index is not None and not 0 <= index < DEVICES:
        raise ZooError(f"there is no device {index}: zoo's stand-in has {DEVICES} devices")
    return CURRENT.index if index is None else index


class CardTensor(Tensor):
    host: Tensor
    npu_format = ND_FORMAT
    """Only a label: in every format the values stay in torch's order."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, host: Tensor, index: int) -> "CardTensor":
        with torch.inference_mode(host.is_inference()):
            tensor: CardTensor = Tensor._make_wrapper_subclass(
                *(cls, host.shape, host.stride(), host.storage_offset()),
                dtype=host.dtype,
                device=torch.device("npu", index),
            )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch(op, *args, **kwargs or {})

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.cpu().detach()!r}"[:-1] + f", device='{self.device}')"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self.dim() else object.__format__(self, spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.cpu().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> Tensor:
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update({**vars(self), "host": on_host(copy)})
        return copy

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        torch._C.TensorBase.data.__set__(self, other)  # type: ignore[attr-defined]
        self.host = on_host(other)

    def data_ptr(self) -> int:
        return self.host.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self.host.untyped_storage()

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError(f"can't convert {self.device} tensor to numpy. Use Tensor.cpu() first.")
        return self.cpu().numpy(force=True)


def on_host(tensor: Tensor) -> Tensor:
    """The memory behind a tensor, with no copy and no synchronisation."""
    return tensor.host if isinstance(tensor, CardTensor) else tensor


def register_device(module: ModuleType) -> None:
    """`module` becomes `torch.npu`."""
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise ZooError(
            f"torch already has a device named {taken}, so the stand-in card cannot be one. "
            "Set TORCH_DEVICE_BACKEND_AUTOLOAD=0 to keep torch from loading it."
        )
    set_up = getattr(backend_registration, "_setup_privateuseone_for_python_backend", None)
    (set_up or set_up_on_torch_2_9)("npu", module)
    library: Any = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
    _libraries.append(library)
    for packet in (aten.empty, aten.empty_strided, *_FACTORIES):
        for op in (getattr(packet, name) for name in packet.overloads()):
            arguments = {argument.name for argument in op._schema.arguments}
            if "device" in arguments and "names" not in arguments:
                library.impl(op, partial(_dispatch, op), "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")


def _copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    """`torch.tensor(data, device="npu")` comes here, since it bypasses `__torch_dispatch__`."""
    STREAM.uploads += source.is_cpu
    on_host(target).copy_(on_host(source))
    return target


def _dispatch(op: Any, *args: Any, **kwargs: Any) -> Any:
    if op.overloadpacket is aten._has_compatible_shallow_copy_type:  # Module.to asks
        return all(isinstance(tensor, CardTensor) for tensor in args)
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    # In inference mode, ops such as `to` and `item` arrive whole, and would hide their copies.
    if tensors and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    # A script's own op for the card launches its kernel on these very tensors.
    key = torch._C.DispatchKey.PrivateUse1
    if op.namespace == "zoo" or (op.namespace != "aten" and op.has_kernel_for_dispatch_key(key)):
        return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)
    if op.overloadpacket not in _TAKE_HOST_TENSORS:
        _require_one_device(op, tensors)
    elif tensors[0].device.type == "npu":
        STREAM.uploads += sum(tensor.is_cpu for tensor in tensors)
    device = kwargs.get("device")
    leaves_card = device is not None and torch.device(device).type != "npu"
    index = next((t.device.index for t in tensors if isinstance(t, CardTensor)), 0)
    if device is not None and not leaves_card:
        index, kwargs["device"] = device_index(device), torch.device("cpu")
    if _reads_back(op, args, device):
        STREAM.synchronise("reading a tensor on the host")
    host_args, host_kwargs = tree_map_only(CardTensor, on_host, (args, kwargs))
    result = _submit(op, partial(as_on_a_card(op), *host_args, **host_kwargs), tensors)
    if leaves_card:
        return result
    written = {id(on_host(tensor)): tensor for tensor in tensors if op._schema.is_mutable}

    def on_card(host: Tensor) -> Tensor:
        if id(host) in written:
            return _following_host(written[id(host)])
        return CardTensor(host, index)

    return tree_map_only(Tensor, on_card, result)


def _require_one_device(op: Any, tensors: list[Tensor]) -> None:
    devices = {t.device for t in tensors if t.dim() or isinstance(t, CardTensor)}
    if len(devices) > 1:
        listed = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {listed}")


def _reads_back(op: Any, args: Any, device: Any) -> bool:
    if op.overloadpacket is aten.copy_:
        return not isinstance(args[0], CardTensor)
    if op.overloadpacket is aten._to_copy:
        return device is not None and torch.device(device).type == "cpu"
    return op.overloadpacket in (aten._local_scalar_dense, aten.equal, *_WAIT_FOR_A_SIZE)


def _submit(op: Any, compute: Callable[[], Any], tensors: list[Tensor]) -> Any:
    """Under capture nothing is computed yet: results are poison until the graph is replayed."""
    if op.overloadpacket in _UNINITIALISED:
        return _poisoned(compute())
    if STREAM.captured is None or op.is_view or torch.Tag.inplace_view in op.tags:
        return compute()
    if op._schema.is_mutable:
        before = [(host, host.clone()) for host in map(on_host, tensors)]
        results = compute()
        for host, values in before:
            if host.shape == values.shape and not torch.equal(host, values):
                host.copy_(values)
        STREAM.submit(compute)
        return results
    results = tree_map_only(Tensor, lambda result: _poisoned(torch.empty_like(result)), compute())

    def replay() -> None:
        for kept, fresh in zip(tree_leaves(results), tree_leaves(compute()), strict=True):
            if isinstance(kept, Tensor):
                kept.copy_(fresh)

    STREAM.submit(replay)
    return results


def _poisoned(host: Tensor) -> Tensor:
    if host.dtype in _BITS:
        host.view(_BITS[host.dtype]).fill_(_unwritten_nan(host.dtype))
        return host
    return host.fill_(poison(host.dtype))


def given_special_values(host: Tensor) -> Tensor:
    """Where it holds an infinity or a NaN that is data, and not the mark of unwritten memory."""
    if host.dtype not in _BITS:
        return torch.zeros_like(host, dtype=torch.bool)
    return ~host.isfinite() & (host.view(_BITS[host.dtype]) != _unwritten_nan(host.dtype))


def _unwritten_nan(dtype: torch.dtype) -> int:
    """A NaN in each type, with a payload that no arithmetic makes."""
    return 0x7FFA << 8 * (dtype.itemsize - 2)


def _following_host(tensor: Tensor) -> Tensor:
    """An op such as `squeeze_` or `resize_` changes the layout of the host tensor alone."""
    host = on_host(tensor)
    layouts = [(t.shape, t.stride(), t.storage_offset()) for t in (tensor, host)]
    if layouts[0] != layouts[1]:
        tensor.data = CardTensor(host, tensor.device.index)
    return tensor
