"""A stand-in for a GPU, so that the code's CUDA branches run on a processor.

Tensors that were sent to `cuda` stay in the processor's memory, and are marked by their storage. As on a
GPU, they do not mix with others, have no `.numpy()`, and each read of a value counts as a wait. Mixed
precision is float16, with a live gradient scaler. It says nothing about a real GPU's speed or kernels.
"""

import weakref
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
Tensor, aten = torch.Tensor, torch.ops.aten
# These take indices or values from the host.
_CROSSING = {aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def _is_cuda(value):
    return isinstance(value, torch.device | str) and str(value).startswith("cuda")


class StandIn:
    def __init__(self):
        self.waits, self.operations, self._storages = 0, 0, weakref.WeakSet()

    def holds(self, tensor):
        return tensor.untyped_storage() in self._storages

    def mark(self, tensor, on_device=True):
        (self._storages.add if on_device else self._storages.discard)(tensor.untyped_storage())
        return tensor


class _Operations(TorchDispatchMode):
    """What is made from a marked tensor is marked, in the backward pass too."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        marked = list(map(self.gpu.holds, tensors))
        result = operation(*args, **(kwargs or {}))
        if any(marked):
            self.gpu.operations += 1
            self.gpu.waits += operation.overloadpacket in (aten._local_scalar_dense, aten.nonzero)
            mixes = any(
                own.ndim and own.numel() and not held for own, held in zip(tensors, marked, strict=True)
            )
            # The backward pass makes zeros of its own, which nothing could mark.
            if mixes and operation.overloadpacket not in _CROSSING and torch._C._current_graph_task_id() < 0:
                raise RuntimeError(f"{operation}: expected all tensors to be on the same device")
            if operation.overloadpacket is not aten.copy_:
                for each in tree_leaves(result):
                    if isinstance(each, Tensor):
                        self.gpu.mark(each)
        return result


class _Devices(TorchFunctionMode):
    """Answers, and follows, all that names a device."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, gpu = kwargs or {}, self.gpu
        held = bool(args) and isinstance(args[0], Tensor) and gpu.holds(args[0])
        if held and function == Tensor.device.__get__:
            return CUDA
        if held and function in (Tensor.numpy, Tensor.__array__):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if function is Tensor.pin_memory:
            return args[0]
        if function in (torch.device, torch._C._nn._parse_to):
            return function(*args, **kwargs)
        named = [kwargs.get("device"), *(args if function is Tensor.to else ())]
        wanted = next((_is_cuda(each) for each in named if isinstance(each, torch.device | str)), None)
        if function is Tensor.cpu:
            wanted = False
        elif function is Tensor.to and len(args) > 1 and isinstance(args[1], Tensor):
            wanted, args = gpu.holds(args[1]), (args[0], args[1].dtype)
        args = [CPU if _is_cuda(each) else each for each in args]
        result = function(*args, **{key: CPU if _is_cuda(own) else own for key, own in kwargs.items()})
        if wanted is None or not isinstance(result, Tensor) or gpu.holds(result) == wanted:
            return result
        gpu.waits += function is Tensor.cpu
        return gpu.mark(result.clone(), wanted)


@contextmanager
def stand_in():
    autocast, generator, gpu = torch.autocast, torch.Generator, StandIn()
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "mem_get_info": lambda *_: (8 * 2**30,) * 2,
        "get_device_properties": lambda *_: SimpleNamespace(name="a stand-in", total_memory=8 * 2**30),
        "default_generators": (torch.default_generator,),
        "is_current_stream_capturing": lambda: False,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, **answers))
        stack.enter_context(patch.object(torch, "autocast", lambda _, **options: autocast("cpu", **options)))
        stack.enter_context(patch.object(torch, "Generator", lambda *_: generator()))
        stack.enter_context(patch.object(torch.accelerator, "current_accelerator", lambda **_: None))
        stack.enter_context(_Operations(gpu))
        stack.enter_context(_Devices(gpu))
        yield gpu
