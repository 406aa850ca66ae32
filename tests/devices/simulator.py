"""Three more devices on a CPU-only torch. They hold real values, and check only placement.

`FIRST` and `SECOND` refuse to mix devices where CUDA does. `LIKE_MPS` also refuses float64, and the
operations for which torch lists no MPS kernel. Importing this changes torch for the whole process.
"""

from importlib.resources import files

import torch
import yaml
from torch.utils import backend_registration
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class _Backend(backend_registration._DummyBackendModule):
    def device_count(self):
        return 3

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device):
        return torch.zeros(1)

    def set_rng_state(self, state, device):
        """Random numbers come from the CPU's generator."""


backend_registration._setup_privateuseone_for_python_backend("gpu", _Backend())
torch._C._set_only_lift_cpu_tensors(True)  # So that torch.tensor(..., device=) comes through here.
torch.accelerator.empty_cache = lambda: None  # These devices have no allocator.
torch.autograd.set_multithreading_enabled(False)  # The mode is for one thread.
# torch.inference_mode(False) enables multithreading again.
torch.autograd.grad = torch.autograd.set_multithreading_enabled(False)(torch.autograd.grad)

CPU = torch.device("cpu")
FIRST, SECOND, LIKE_MPS = (torch.device("gpu", index) for index in range(3))
aten = torch.ops.aten
_COPIES = {aten.copy_, aten._to_copy}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def _without_mps_kernel():
    """The names of the operations that torch implements for each device, but not for MPS."""
    listing = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(listing.read_text("utf-8"), yaml.CSafeLoader)
    by_name = {entry["func"].split("(")[0]: entry for entry in entries}
    for name, entry in by_name.items():
        implementation = by_name[entry.get("structured_delegate", name)]
        backends = ", ".join([*entry.get("dispatch", ()), *implementation.get("dispatch", ())])
        is_general = "Composite" in backends
        if {"CPU", "MPS"}.intersection(backends.split(", ")) == {"CPU"} and not is_general:
            yield f"aten::{name}"


_NOT_ON_MPS = set(_without_mps_kernel())


class OnDevice(torch.Tensor):
    """A tensor that claims to be on another device, and keeps its values in `on_cpu`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, on_cpu, device):
        layout = {"strides": on_cpu.stride(), "storage_offset": on_cpu.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, on_cpu.shape, **layout, dtype=on_cpu.dtype, device=device
        )
        self.on_cpu = on_cpu
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})

    def __repr__(self):
        return f"{self.on_cpu} on {self.device}"

    def tolist(self):
        return self.on_cpu.tolist()

    def data_ptr(self):
        return self.on_cpu.data_ptr()

    def untyped_storage(self):
        return self.on_cpu.untyped_storage()

    def new_tensor(self, values):  # torch's own would lose the device's index.
        return torch.tensor(values, dtype=self.dtype, device=self.device)

    def numpy(self, **_):
        raise TypeError(f"Can't convert a tensor on {self.device} to NumPy.")


def _device_of(operation, args, tensors):
    """The one device that the operation runs on."""
    if operation.overloadpacket in _COPIES:
        return args[0].device
    if operation.overloadpacket in _INDEXING:  # Indices, and one value, may be on the CPU.
        indices = [index for index in args[1] if index is not None and index.device != CPU]
        values = [value for value in args[2:3] if value.ndim]
        counted = [args[0], *indices, *values]
    elif torch.Tag.pointwise in operation.tags or "fill" in operation.name():  # So may a scalar.
        written = tensors[:1] if operation._schema.is_mutable else []
        counted = written + [t for t in tensors if t.ndim or t.device != CPU]
    else:
        counted = tensors
    devices = {tensor.device for tensor in counted}
    if len(devices) > 1:
        raise RuntimeError(f"{operation} got tensors on {sorted(map(str, devices))}.")
    return devices.pop() if devices else CPU


def _run(operation, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    target = kwargs.get("device")
    to_gpu = target is not None and target.type == "gpu"
    if not to_gpu and not any(isinstance(tensor, OnDevice) for tensor in tensors):
        return operation(*args, **kwargs)

    device = _device_of(operation, args, tensors)
    if target is not None:
        device = torch.device("gpu", target.index or 0) if to_gpu else target
    if to_gpu:
        kwargs = kwargs | {"device": CPU}
    real_args, real_kwargs = tree_map_only(OnDevice, lambda t: t.on_cpu, (args, kwargs))
    result = operation(*real_args, **real_kwargs)

    if LIKE_MPS in [device, *(tensor.device for tensor in tensors)]:
        if operation.name() in _NOT_ON_MPS:
            raise NotImplementedError(f"{operation} has no kernel for MPS.")
        involved = [*tensors, *tree_leaves(result)]
        if any(getattr(x, "dtype", None) == torch.float64 for x in involved):
            raise TypeError(f"{operation}: {LIKE_MPS} has no float64.")
    if operation._schema.is_mutable and isinstance(result, torch.Tensor):
        changed = next(t for t in tensors if getattr(t, "on_cpu", t) is result)
        if (changed.shape, changed.stride()) != (result.shape, result.stride()):  # As by squeeze_.
            with no_dispatch():
                changed.data = OnDevice(result, changed.device)
        return changed
    if device.type != "gpu":
        return result
    return tree_map_only(torch.Tensor, lambda t: OnDevice(t, device), result)


class Devices(TorchDispatchMode):
    """While it is entered, tensors can be made on the devices and moved to them."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})
