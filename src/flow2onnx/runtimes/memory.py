"""One memory budget for this process and all the children that it runs models in.

A check holds a model several times over: in the converter, in the source's runtime and in onnxruntime. A
limit for each process would let their sum grow past what the machine has, so they share one budget.
"""

import ctypes
import mmap
import sys
import threading
from contextvars import ContextVar
from typing import Protocol, Self

import psutil

_BASE_BYTES = 10**9
_COPIES_OF_WEIGHTS = 3
# A node takes memory in the converter and in each runtime. The base has room for so many of them.
_NODES_IN_THE_BASE, _MOST_NODES = 10_000, 100_000
_BYTES_PER_NODE = 25_000
# Memory is polled, and only while a child works. This is left free for what is allocated unobserved.
_RESERVE_BYTES = 2**27
_LARGE_SEGMENT_BYTES = 2**22

_active: ContextVar["MemoryBudget | None"] = ContextVar("memory_budget", default=None)


def bytes_for_check(weight_bytes: int, nodes: int = 0) -> int:
    """Return the memory within which a model with so many weights and nodes is converted and checked."""
    for_nodes = _BYTES_PER_NODE * max(min(nodes, _MOST_NODES) - _NODES_IN_THE_BASE, 0)
    return _BASE_BYTES + _COPIES_OF_WEIGHTS * weight_bytes + for_nodes


class Member(Protocol):
    """A child process that can give up its memory, since it loads its model again when it is next used."""

    def memory(self) -> int:
        """Return its resident bytes, or 0 if it has ended."""

    def release(self) -> None:
        """End the process."""


class MemoryBudget:
    """Keeps the resident memory of all our processes together under 1 GB plus three times the weights.

    Each child that is entered inside `with budget:` joins it. Most models fit into all their runtimes at
    once. Where they do not, the children take turns: the one that is at work calls `make_room`, which
    ends the others.

    This process may belong to a program that holds much else. So of what it holds at the start, only
    `held` bytes count. All that it allocates later counts in full.

    For example, 400 MB of weights give a budget of 2.2 GB, less a small reserve. If this process holds
    0.5 GB and TensorFlow's child 1 GB, the latter is ended once onnxruntime's child passes about 0.6 GB.
    """

    def __init__(self, weight_bytes: int, held: int, nodes: int = 0) -> None:
        self.members: list[Member] = []
        # A child that works in the background, at the same time as others. It is never ended to make room.
        self.preferred: Member | None = None
        self._process = psutil.Process()
        self._uncounted = max(0, self._process.memory_info().rss - held)
        self._limit = bytes_for_check(weight_bytes, nodes) - _RESERVE_BYTES
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._outer = _active.get()
        _active.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _active.set(self._outer)

    def make_room(self, worker: Member) -> bool:
        """End children, the largest first, until the budget holds. Return whether it does.

        `worker` is the child that is at work, and is spared. But while there is a `preferred` child, only
        that one is spared, so `worker` itself may be ended.
        """
        with self._lock:
            sizes = {member: member.memory() for member in list(self.members)}
            own_size = max(0, self._process.memory_info().rss - self._uncounted)
            excess = own_size + sum(sizes.values()) - self._limit
            spared = self.preferred or worker
            for member in sorted(sizes, key=sizes.__getitem__, reverse=True):
                if excess > 0 and sizes[member] and member is not spared:
                    member.release()
                    excess -= sizes[member]
            return excess <= 0


def active_budget() -> MemoryBudget | None:
    """Return the budget that this thread has entered last, if any."""
    return _active.get()


def release_library_pages() -> None:
    """Take the pages of large shared libraries out of this process's resident memory, on Linux.

    Loading TensorFlow touches 400 MB of symbol tables and code, and little of that is used again. A page
    that is used again comes back from its file, so only segments that equal their file are released.
    """
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for segment in psutil.Process().memory_maps(grouped=False):
        equals_its_file = "w" not in segment.perms and not segment.anonymous and not segment.swap
        if equals_its_file and ".so" in segment.path and segment.rss > _LARGE_SEGMENT_BYTES:
            start, end = (int(address, 16) for address in segment.addr.split("-"))
            madvise(start, end - start, mmap.MADV_DONTNEED)
