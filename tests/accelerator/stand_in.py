"""A stand-in accelerator, in plain Python on any build of torch.

Like CUDA, it refuses operators that mix devices, and ``.numpy()``. It rounds products under TF32,
keeps a current device for each thread, and notes when the host waits. Its kernels are the CPU's and
run at once, so it shows no races between streams, no allocator and no autocast. Whatever the
current device is, its tensors say that they are on device 0.

A back end cannot be taken out of torch again, so ``install`` is for processes of their own. To run
a command, and the workers that it starts, on a machine with one such device:

    python -m tests.accelerator.stand_in hsgd check
"""

import functools
import runpy
import sys
import types
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.utils import _device, backend_registration

from hsgd.cli import check
from hsgd.launch import LocalWorkers
from tests.accelerator import kernels, runtime
from tests.accelerator.runtime import KIND


def install(rank=0, *, devices):
    """Give this process so many devices. With two or more, its process groups have NCCL."""
    # These look at names that are replaced below, and must find the real ones.
    import torch._dynamo

    _device._device_constructors()

    runtime.reset(devices)
    backend_registration._setup_privateuseone_for_python_backend(KIND, DeviceModule())
    kernels.register()
    # Autograd's thread for the device would ask the back end for streams.
    torch.autograd.set_multithreading_enabled(False)
    _add_streams_and_pinned_memory()
    _let_gloo_reduce()
    check._MOST_BYTES = check._MOST_BYTES_ON_CPU  # A model for a GPU would take minutes here.
    if devices > 1:
        _add_nccl()


class DeviceModule(backend_registration._DummyBackendModule):
    """What ``torch.cuda`` is to a GPU."""

    def device_count(self):
        return runtime.state.devices

    def current_device(self):
        return runtime.thread.device_index

    def device(self, device):
        return runtime.device_index(runtime.index_of(device))

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


class Nccl:
    """gloo on the same bytes, with NCCL's demands on tensors and its two kinds of waiting."""

    Options = types.SimpleNamespace

    def __init__(self, store, rank, size, options):
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        self._posted = 0

    def allreduce(self, tensors):
        return self._post(self._gloo.allreduce, tensors)

    def broadcast(self, tensors, options):
        return self._post(self._gloo.broadcast, tensors, options)

    def abort(self):
        pass

    def _post(self, collective, tensors, *options):
        (tensor,) = tensors
        assert kernels.is_on_device(tensor) and tensor.is_contiguous()
        if not self._posted:  # NCCL builds a communicator at its first use.
            runtime.state.communicators.append(runtime.thread.device_index)
        self._posted += 1
        return Work(collective([kernels.host_view(tensor)], *options), self, self._posted)


@dataclass
class Work:
    on_gloo: dist.Work
    communicator: Nccl
    number: int

    def wait(self, timeout=None):
        """With no timeout, NCCL lets the host go on, and only the stream waits."""
        self.on_gloo.wait()
        unfinished = runtime.thread.unfinished
        if timeout is None:
            unfinished.append(self)
        else:
            unfinished[:] = [work for work in unfinished if not self._follows(work)]

    def _follows(self, other):
        return self.communicator is other.communicator and self.number >= other.number


def _add_streams_and_pinned_memory():
    """torch's Python back end has neither."""
    empty = torch.empty
    torch.empty = lambda *args, pin_memory=False, **kwargs: empty(*args, **kwargs)
    torch.Tensor.pin_memory = runtime.pin_memory
    torch.Tensor.record_stream = lambda tensor, stream: None
    torch.Stream = runtime.Stream
    vars(torch.accelerator).update(
        current_device_index=lambda: runtime.thread.device_index,
        current_stream=functools.partial(runtime.Stream, is_new=False),
        device_index=runtime.device_index,
        set_device_index=runtime.set_device_index,
        set_stream=lambda stream: runtime.set_device_index(stream.device_index),
        synchronize=lambda device=None: runtime.wait_for_stream(),
    )


def _let_gloo_reduce():
    """It does so for CUDA's tensors, and PyTorch's averager needs that."""
    all_reduce = dist.all_reduce
    dist.all_reduce = lambda tensor, *args, **kwargs: all_reduce(
        kernels.host_view(tensor), *args, **kwargs
    )


def _add_nccl():
    dist.ProcessGroupNCCL = Nccl
    dist.get_backend_config = lambda group=None: f"cpu:gloo,{KIND}:nccl"


def _run_command():
    from tests.accelerator import stand_in  # Workers look for ``install`` under this name.

    on_one_device = functools.partial(stand_in.install, devices=1)
    on_one_device()
    LocalWorkers.__init__ = functools.partialmethod(LocalWorkers.__init__, prepare=on_one_device)
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _run_command()
