"""A task's use of a PyTorch device: finding it, sharing it with others, and copying rows to it.

A task in `products.py` does all its work inside `open_session`. That waits for room on the GPU,
lends the task two CUDA streams, and overrides the PyTorch settings that would spoil its results.
`route.py` calls `has_fast_float64` and `usable_bytes` on each worker, before a fit.

The *host* is the CPU and its memory. The device may be the CPU too, where streams do nothing.
"""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from queue import LifoQueue
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from dask_rff.engine.cluster import MemoryGate
from dask_rff.utils.arrays import Array, Matrix, dense, is_on_gpu

# A GPU multiplies float64 at half the speed of float32 or better, or else at a sixteenth or worse.
# A bound between the two gives every card of one model the same answer, despite a noisy clock.
_MAX_FLOAT64_SLOWDOWN = 5
# The order of the square matrices whose product is timed. A heuristic.
_TIMED_ORDER = 2048
# The number of timings, of which the shortest counts. A heuristic.
_N_TIMINGS = 5
# One task computes while another starts or finishes. More would only take the GPU's memory.
_MAX_TASKS_PER_GPU = 2
# The rest of a GPU's memory is left for the libraries' workspace and fragmentation. A heuristic.
_USABLE_MEMORY_SHARE = 0.9


def find_device(name: str) -> torch.device:
    """Return the device of this name, or raise ValueError if this process has no such device."""
    device = torch.device(name)
    n_gpus = torch.cuda.device_count()
    if device.type == "cuda" and (device.index or 0) >= n_gpus:
        reason = f"sees {n_gpus} GPUs" if torch.version.cuda else "is a build without CUDA"
        raise ValueError(
            f"device={name!r} is not available: PyTorch {torch.__version__} {reason} in a process "
            "that is to run tasks. Use device='cpu'."
        )
    return device


def has_fast_float64(name: str) -> bool:
    """Return whether float64 costs little more than float32 on this GPU, or is the only choice.

    The products are timed, since cards of one compute capability differ: the H100's float64 is
    fast and the H20's is slow.
    """
    device = find_device(name)
    if device.type != "cuda":
        return False
    if _reduced_float32_mode(device):
        # `open_session` would refuse float32.
        return True
    float64_seconds = _time_product(device, torch.float64)
    float32_seconds = _time_product(device, torch.float32)
    return float64_seconds < _MAX_FLOAT64_SLOWDOWN * float32_seconds


@cache
def _time_product(device: torch.device, dtype: torch.dtype) -> float:
    """Return the seconds of the fastest of a few square products. The first also loads kernels."""
    matrix = torch.ones((_TIMED_ORDER, _TIMED_ORDER), dtype=dtype, device=device)
    durations = []
    for _ in range(_N_TIMINGS):
        start = time.perf_counter()
        # Reading a value waits for the device to finish.
        (matrix @ matrix)[0, 0].item()
        durations.append(time.perf_counter() - start)
    return min(durations)


def _reduced_float32_mode(device: torch.device) -> str | None:
    """Return "tf32" or "bf16" if PyTorch is set to multiply float32 in that shorter type."""
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    mode = backend.matmul.fp32_precision
    return mode if mode in ("tf32", "bf16") else None


def usable_bytes(name: str) -> float:
    """Return the GPU memory that tasks may use, including what PyTorch has reserved already."""
    device = find_device(name)
    if device.type != "cuda":
        return math.inf
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return _USABLE_MEMORY_SHARE * (free_bytes + torch.cuda.memory_reserved(device))


def integer_product(A: torch.Tensor, B: torch.Tensor) -> torch.Tensor:
    """Return A B' in int32, for contiguous int8 matrices whose sizes are all multiples of 32.

    CUDA needs over 16 rows and multiples of 8, and cuBLAS supports only this layout everywhere.
    """
    return torch._int_mm(A, B.T)


class _SingleThreadLimit:
    """A context in which PyTorch uses one CPU thread, since Dask's tasks fill the cores already.

    PyTorch has a limit for each thread, and a new thread starts from the last limit that was set
    anywhere. So the user's limit is read only when no task is inside, and every task restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._n_tasks_inside = 0
        self._user_limit = 1

    def __enter__(self) -> None:
        with self._lock:
            # The first use on a thread initialises its limit, so this call must come before ours,
            # even when its result is not needed.
            current_limit = torch.get_num_threads()
            if self._n_tasks_inside == 0:
                self._user_limit = current_limit
            self._n_tasks_inside += 1
            torch.set_num_threads(1)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._n_tasks_inside -= 1
            torch.set_num_threads(self._user_limit)


_single_thread = _SingleThreadLimit()


class _Streams(NamedTuple):
    """The two queues of one task. With two, the copy of one block overlaps work on another."""

    # Each is a `torch.cuda.Stream` or a `torch.cpu.Stream`, which share no typed interface.
    compute: Any
    copy: Any


class _SharedGpu:
    """Admits the tasks of this process to one GPU, and lends each a pair of streams.

    PyTorch reserves memory for each stream separately and never shares it. So the same few streams
    serve every task, whichever thread it runs on. They are reused last in, first out, so that a
    task that runs alone always gets the same pair.
    """

    def __init__(self, device: torch.device) -> None:
        self._name = str(device)
        self._memory_gate = MemoryGate()
        self._idle_streams: LifoQueue[_Streams] = LifoQueue()
        # PyTorch does not annotate this constructor.
        new_stream: Any = torch.cuda.Stream
        for _ in range(_MAX_TASKS_PER_GPU):
            self._idle_streams.put(_Streams(compute=new_stream(device), copy=new_stream(device)))

    @contextmanager
    def borrow_streams(self, task_bytes: int) -> Iterator[_Streams]:
        """Wait until `task_bytes` fit beside any running task and a pair is idle, and yield it."""
        with self._memory_gate.entered(task_bytes, usable_bytes(self._name)):
            streams = self._idle_streams.get()
            try:
                yield streams
            finally:
                self._idle_streams.put(streams)


# By device index, the GPUs that this process has used.
_shared_gpus: dict[int, _SharedGpu] = {}
_shared_gpus_lock = threading.Lock()


def _shared_gpu(device: torch.device) -> _SharedGpu:
    """Return this process's one `_SharedGpu` for a device. Plain "cuda" is the current device."""
    index = torch.cuda.current_device() if device.index is None else device.index
    with _shared_gpus_lock:
        if index not in _shared_gpus:
            _shared_gpus[index] = _SharedGpu(torch.device("cuda", index))
        return _shared_gpus[index]


class Session:
    """One task's access to a device, through which it moves arrays there. See `open_session`."""

    def __init__(self, device: torch.device, streams: _Streams) -> None:
        self.device = device
        self.is_gpu = device.type == "cuda"
        self._streams = streams
        # `torch.cuda` or `torch.cpu`.
        self._device_module = torch.get_device_module(device)
        # The tensors of the last upload, which are referenced only to keep their memory allocated.
        self._blocks_in_use: Sequence[torch.Tensor] = []

    def on_compute_stream(self) -> AbstractContextManager[object]:
        """Return a context in which PyTorch queues its operations on the compute stream."""
        return self._device_module.stream(self._streams.compute)

    def to_tensor(self, values: Array, dtype: torch.dtype = torch.float64) -> torch.Tensor:
        """Return a copy of a small array on the device. Blocks of rows go through `upload`."""
        return torch.tensor(np.ascontiguousarray(values), dtype=dtype, device=self.device)

    def upload(self, *blocks: Matrix) -> Sequence[torch.Tensor]:
        """Copy blocks to the device, while it is still working on those of the previous call.

        The tensors of that previous call must not be used again. A type that float32 holds exactly
        arrives as float32, and any other as float64.
        """
        tensors = [self._start_copy(block) for block in blocks]
        if self.is_gpu:
            # The previous tensors were allocated on the copy stream, which would reuse their memory
            # as soon as they were freed. So they are released only once the compute stream is done.
            self._streams.compute.synchronize()
            self._blocks_in_use = tensors
        self._streams.compute.wait_stream(self._streams.copy)
        return tensors

    def _start_copy(self, block: Matrix) -> torch.Tensor:
        """Return a block as a dense tensor on the device, whose copy may still be under way."""
        dtype = torch.float32 if np.can_cast(block.dtype, np.float32) else torch.float64
        if is_on_gpu(block):
            # A CuPy array is used in place, if its device and type are right.
            return from_dlpack(block).to(self.device, dtype)
        # A copy to a GPU is asynchronous only from pinned (page-locked) memory.
        staging = torch.empty(block.shape, dtype=dtype, pin_memory=self.is_gpu)
        staging.numpy()[...] = dense(block)
        with self._device_module.stream(self._streams.copy):
            return staging.to(self.device, non_blocking=True)


@contextmanager
def open_session(name: str, dtype: torch.dtype, task_bytes: int) -> Iterator[Session]:
    """Use a device for products in `dtype`, once it has `task_bytes` of memory to spare.

    Results must be copied to the host before the session ends. Raise ValueError for float32 if
    PyTorch is set to multiply that with fewer digits.
    """
    device = find_device(name)
    if dtype == torch.float32:
        reduced_mode = _reduced_float32_mode(device)
        if reduced_mode:
            raise ValueError(
                f"PyTorch is set to multiply float32 as {reduced_mode}, which keeps three digits "
                "or fewer. Call torch.set_float32_matmul_precision('highest'), or pass "
                "precision='float64'."
            )

    borrowed_streams: AbstractContextManager[_Streams]
    if device.type == "cuda":
        borrowed_streams = _shared_gpu(device).borrow_streams(task_bytes)
    else:
        borrowed_streams = nullcontext(_Streams(torch.cpu.Stream(), torch.cpu.Stream()))
    with borrowed_streams as streams:
        session = Session(device, streams)
        # A surrounding autocast would take the products in half precision.
        no_autocast = torch.autocast(device.type, enabled=False)
        with _single_thread, no_autocast, session.on_compute_stream():
            yield session
