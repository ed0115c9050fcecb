"""A task's use of a device: its checks, its threads and streams, and the copying of rows."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from dask_rff.utils.arrays import Matrix, dense, is_on_gpu

# Compute capabilities whose tensor cores multiply float64 as fast as plain float32.
_FAST_FLOAT64 = {(8, 0), (9, 0), (10, 0)}
# One task computes while another starts or finishes. More would only take the GPU's memory.
_gpu_places = threading.BoundedSemaphore(2)


def find(name: str) -> torch.device:
    device, count = torch.device(name), torch.cuda.device_count()
    if device.type == "cuda" and (device.index or 0) >= count:
        reason = f"sees {count} GPUs" if torch.version.cuda else "is a build without CUDA"
        raise ValueError(
            f"device={name!r} is not available: PyTorch {torch.__version__} {reason} in a process "
            "that is to run tasks. Use device='cpu'."
        )
    return device


def has_fast_float64(name: str) -> bool:
    device = find(name)
    return device.type == "cuda" and torch.cuda.get_device_capability(device) in _FAST_FLOAT64


def has_fast_int8() -> bool:
    """PyTorch hands int8 products to oneDNN on these CPUs, and loops over them on all others."""
    return bool(torch.cpu.get_capabilities().get("avx512_vnni"))


def integer_product(A: torch.Tensor, B: torch.Tensor) -> torch.Tensor:
    """A B' in int32, for contiguous int8 matrices whose sizes are all multiples of 32.

    CUDA needs over 16 rows and multiples of 8, and cuBLAS supports only this layout everywhere.
    """
    return torch._int_mm(A, B.T)


class _OneThread:
    """PyTorch has a limit for each thread, and new threads start from the last that was set."""

    def __init__(self) -> None:
        self._lock, self._inside, self._original = threading.Lock(), 0, 1

    def __enter__(self) -> None:
        with self._lock:
            # The first use on a thread sets its limit, so that must come before ours.
            limit = torch.get_num_threads()
            self._original = self._original if self._inside else limit
            self._inside += 1
            torch.set_num_threads(1)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._inside -= 1
            torch.set_num_threads(self._original)


_one_thread = _OneThread()


class Session:
    """Work is queued on a stream of the task's own, and copies on another, so that they overlap."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_gpu = device, device.type == "cuda"
        self.streams: Any = torch.get_device_module(device)
        # The CPU's streams take no device.
        self.work, self._copies = (self.streams.Stream(*[device] * self.is_gpu) for _ in range(2))
        # Memory from one stream must not be reused while the other may still be reading it.
        self._held: list[torch.Tensor] = []

    def constant(self, values: Any, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        return torch.tensor(np.ascontiguousarray(values), dtype=dtype, device=self.device)

    def upload(self, *blocks: Matrix) -> Sequence[torch.Tensor]:
        """Without waiting. Types that float32 holds exactly travel as that, others as float64."""
        tensors = [self._tensor(block) for block in blocks]
        self.work.wait_stream(self._copies)
        self._held += tensors if self.is_gpu else []
        return tensors

    def _tensor(self, block: Matrix) -> torch.Tensor:
        if is_on_gpu(block):
            return from_dlpack(block).to(self.device)
        dtype = torch.float32 if np.can_cast(block.dtype, np.float32) else torch.float64
        staged = torch.empty(block.shape, dtype=dtype, pin_memory=self.is_gpu)
        staged.numpy()[...] = dense(block)
        with self.streams.stream(self._copies):
            return staged.to(self.device, non_blocking=True)


@contextmanager
def session(name: str, dtype: torch.dtype) -> Iterator[Session]:
    """For products in `dtype`. Results must be on the host before it ends."""
    opened = Session(find(name))
    backend: Any = torch.backends.cuda if opened.is_gpu else torch.backends.mkldnn
    if dtype == torch.float32 and (mode := backend.matmul.fp32_precision) in ("tf32", "bf16"):
        raise ValueError(
            f"PyTorch is set to multiply float32 as {mode}, which keeps three digits or fewer. "
            "Call torch.set_float32_matmul_precision('highest'), or pass precision='float64'."
        )
    place = _gpu_places if opened.is_gpu else nullcontext()
    with place, _one_thread, opened.streams.stream(opened.work):
        yield opened
