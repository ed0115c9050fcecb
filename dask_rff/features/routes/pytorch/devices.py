"""A task's use of a device: its checks, its threads and streams, and the copying of rows."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from queue import LifoQueue
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from dask_rff.engine.cluster import MemoryGate
from dask_rff.utils.arrays import Matrix, dense, is_on_gpu

# A GPU multiplies float64 at half the speed of float32 or better, or else at a sixteenth or worse.
# A bound between the two gives every card of one model the same answer, despite a noisy clock.
_SLOWEST_FAST_FLOAT64 = 5
_TIMED_ORDER = 2048
# One task computes while another starts or finishes. More would only take the GPU's memory.
_TASKS_PER_GPU = 2
# The rest of a GPU's memory is left for the libraries' work space and the allocator's gaps.
_USABLE_SHARE = 0.9


def find(name: str) -> torch.device:
    """Return the device of this name, or raise ValueError if this process has no such device."""
    device, count = torch.device(name), torch.cuda.device_count()
    if device.type == "cuda" and (device.index or 0) >= count:
        reason = f"sees {count} GPUs" if torch.version.cuda else "is a build without CUDA"
        raise ValueError(
            f"device={name!r} is not available: PyTorch {torch.__version__} {reason} in a process "
            "that is to run tasks. Use device='cpu'."
        )
    return device


def has_fast_float64(name: str) -> bool:
    """Whether float64 costs little more than float32 on this GPU, or is the only sound choice.

    The products are timed, since cards of one compute capability differ: the H100's float64 is
    fast and the H20's is slow.
    """
    if (device := find(name)).type != "cuda":
        return False
    if _reduced_float32(device):
        return True
    double, single = (_product_seconds(device, dtype) for dtype in (torch.float64, torch.float32))
    return double < _SLOWEST_FAST_FLOAT64 * single


@cache
def _product_seconds(device: torch.device, dtype: torch.dtype) -> float:
    """Return the shortest time of a few square products. The first also loads their kernels."""
    A, times = torch.ones((_TIMED_ORDER, _TIMED_ORDER), dtype=dtype, device=device), []
    for _ in range(5):
        start = time.perf_counter()
        # Reading a value waits for the device.
        (A @ A)[0, 0].item()
        times.append(time.perf_counter() - start)
    return min(times)


def _reduced_float32(device: torch.device) -> str | None:
    """Return the shorter type in which PyTorch is set to multiply float32, if there is one."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    return mode if (mode := backend.matmul.fp32_precision) in ("tf32", "bf16") else None


def usable_bytes(name: str) -> float:
    """Return the GPU memory that tasks may use, including what PyTorch has reserved already."""
    if (device := find(name)).type != "cuda":
        return math.inf
    return _USABLE_SHARE * (torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device))


def integer_product(A: torch.Tensor, B: torch.Tensor) -> torch.Tensor:
    """Return A B' in int32, for contiguous int8 matrices whose sizes are all multiples of 32.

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


class _Gpu:
    """Admits the tasks of this process to one GPU, and lends each a pair of streams.

    PyTorch reserves memory for each stream apart and never shares it. So the same few streams
    serve every task, whichever thread it runs on, and a task that runs alone always gets the same.
    """

    def __init__(self, device: torch.device) -> None:
        self._name, self._gate = str(device), MemoryGate()
        self._idle: LifoQueue[tuple[Any, Any]] = LifoQueue()
        stream: Any = torch.cuda.Stream
        for _ in range(_TASKS_PER_GPU):
            self._idle.put((stream(device), stream(device)))

    @contextmanager
    def streams(self, need: int) -> Iterator[tuple[Any, Any]]:
        """Wait until `need` bytes fit beside the running task's, and yield the two streams."""
        with self._gate.entered(need, usable_bytes(self._name)):
            pair = self._idle.get()
            try:
                yield pair
            finally:
                self._idle.put(pair)


_gpus: dict[int, _Gpu] = {}
_gpus_lock = threading.Lock()


def _gpu(device: torch.device) -> _Gpu:
    number = torch.cuda.current_device() if device.index is None else device.index
    with _gpus_lock:
        if number not in _gpus:
            _gpus[number] = _Gpu(torch.device("cuda", number))
        return _gpus[number]


class Session:
    """Work is queued on one stream and copies on another, so that they overlap."""

    def __init__(self, device: torch.device, work: Any, copies: Any) -> None:
        self.device, self.is_gpu = device, device.type == "cuda"
        self.streams: Any = torch.get_device_module(device)
        self.work, self._copies = work, copies
        self._held: Sequence[torch.Tensor] = []

    def constant(self, values: Any, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        return torch.tensor(np.ascontiguousarray(values), dtype=dtype, device=self.device)

    def upload(self, *blocks: Matrix) -> Sequence[torch.Tensor]:
        """Copy blocks to the device while it works on the last ones, which may not be used again.

        Types that float32 holds exactly arrive as that, and all others as float64.
        """
        tensors = [self._tensor(block) for block in blocks]
        if self.is_gpu:
            # Memory from one stream must not be reused while the other may still be reading it.
            self.work.synchronize()
            self._held = tensors
        self.work.wait_stream(self._copies)
        return tensors

    def _tensor(self, block: Matrix) -> torch.Tensor:
        dtype = torch.float32 if np.can_cast(block.dtype, np.float32) else torch.float64
        if is_on_gpu(block):
            return from_dlpack(block).to(self.device, dtype)
        staged = torch.empty(block.shape, dtype=dtype, pin_memory=self.is_gpu)
        staged.numpy()[...] = dense(block)
        with self.streams.stream(self._copies):
            return staged.to(self.device, non_blocking=True)


@contextmanager
def session(name: str, dtype: torch.dtype, need: int) -> Iterator[Session]:
    """Use a device for products in `dtype`, with `need` bytes of a GPU's memory.

    Results must be on the host before the session ends.
    """
    device = find(name)
    if dtype == torch.float32 and (mode := _reduced_float32(device)):
        raise ValueError(
            f"PyTorch is set to multiply float32 as {mode}, which keeps three digits or fewer. "
            "Call torch.set_float32_matmul_precision('highest'), or pass precision='float64'."
        )
    on_cpu = nullcontext((torch.cpu.Stream(), torch.cpu.Stream()))
    with _gpu(device).streams(need) if device.type == "cuda" else on_cpu as pair:
        opened = Session(device, *pair)
        # A surrounding autocast would take the products in half precision.
        exact = torch.autocast(device.type, enabled=False)
        with _one_thread, exact, opened.streams.stream(opened.work):
            yield opened
