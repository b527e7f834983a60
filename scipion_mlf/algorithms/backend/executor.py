"""Map and map-reduce operations over the threads of a process and over MPI ranks."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from copy import copy
from dataclasses import is_dataclass
from functools import partial
from threading import Condition, local
from typing import Any, Callable, Iterable, Iterator, Sequence, TypeVar

import scipy.fft
from threadpoolctl import threadpool_limits

from ...ranks import Communicator
from .arrays import HOST, Backend, get_backend, to_host

Item = TypeVar("Item")
Result = TypeVar("Result")
Totals = TypeVar("Totals")

_MAX_CONCURRENT_VOXELS = 2**25  # a task's temporary arrays take about 60 bytes per voxel
_DEVICE_THREAD_COUNT = 4  # each holds a batch in the device's memory


def get_max_task_count(voxel_count: int) -> int:
    """Return how many tasks on maps of `voxel_count` may run at once."""
    return max(_MAX_CONCURRENT_VOXELS // voxel_count, 1)


class Executor:
    """A thread pool on each MPI rank. Results are in item order for any thread count.

    Methods that are marked collective must be called by all ranks, from their main threads.

    Attributes
    ----------
    backend
        Where this executor's tasks put their arrays.
    device
        The executor of the E-step, the insertion and the M-step. Without a GPU it is this one.
    """

    def __init__(
        self,
        thread_count: int = 1,
        communicator: Communicator | None = None,
        backend: Backend = HOST,
    ) -> None:
        self.communicator = communicator or Communicator()
        self.backend = backend
        self.device = self
        self.set_thread_count(thread_count)

    def attach_device(self, backend: Backend) -> None:
        """Give `device` a few threads of its own, which prepare batches while `backend` works."""
        self.device = Executor(
            min(self.thread_count, _DEVICE_THREAD_COUNT), self.communicator, backend
        )

    @property
    def is_root(self) -> bool:
        """Whether this is the rank that writes files."""
        return self.communicator.is_root

    @property
    def rank_count(self) -> int:
        return self.communicator.rank_count

    def set_thread_count(self, thread_count: int) -> None:
        self.thread_count = self._max_task_count = thread_count
        self._thread_state = local()
        arguments = self.backend, self._thread_state
        self._pool = ThreadPoolExecutor(thread_count, "", _initialize_pool_thread, arguments)

    def limit_tasks(self, voxel_count: int) -> Executor:
        """Return an executor that bounds the memory of tasks on maps of `voxel_count`."""
        limited = copy(self)
        limited._max_task_count = min(get_max_task_count(voxel_count), self.thread_count)
        return limited

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Map lazily on this rank's threads, holding at most two pending results per thread.

        Within a task the map is serial, since tasks that all waited for the pool would deadlock.
        """
        is_limited = self._max_task_count < self.thread_count
        max_pending_count = self._max_task_count if is_limited else 2 * self.thread_count
        if self.thread_count == 1 or getattr(self._thread_state, "is_in_pool", False):
            yield from map(function, items)
            return
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self._pool.submit(function, item))
            if len(pending) >= max_pending_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    def map_to_list(
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result]:
        """Map on this rank's threads, and return all results.

        If there are fewer items than threads, the FFTs of each item use the spare threads.
        """
        items = list(items)
        fft_thread_count = max(self.thread_count // min(len(items) or 1, self._max_task_count), 1)

        def map_item(item: Item) -> Result:
            with scipy.fft.set_workers(fft_thread_count):
                return function(item)

        return list(self.map(map_item, items))

    def create_serial_queue(self) -> SerialQueue:
        """Return a queue whose tasks run in order on this rank's threads."""
        return SerialQueue(self._pool if self.thread_count > 1 else None, 2 * self.thread_count)

    def map_distributed(
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Map over all threads of all ranks, and return all results on each rank. Collective."""
        return self.communicator.gather_all(
            self.map_to_list(function, self.communicator.get_local_slice(items))
        )

    def map_reduce(
        self,
        create_mapper: Callable[[int], Callable[[Item], Result]],
        partitions: Sequence[Sequence[Item]],
        reduce: Callable[[Iterator[Result]], Totals],
    ) -> Totals:
        """Map the items of `partitions` over all threads and ranks, and reduce them. Collective.

        Parameters
        ----------
        create_mapper
            Returns the function for the items of the partition with the given index. It is called
            only if this rank has items of that partition, and on another thread while the
            preceding partition is mapped, so it must make no collective call.
        partitions
            Sequences of items, of similar total cost.
        reduce
            Consumes this rank's results in order, and returns totals as in `reduce_partitions`.
        """

        def generate_tasks(slices: list[Sequence[Item]]) -> Iterator[Callable[[], Result]]:
            indices = [index for index, items in enumerate(slices) if items]
            mappers = self._prefetch_results(create_mapper, indices)
            for index in indices:
                mapper = next(mappers)
                yield from (partial(mapper, item) for item in slices[index])
                del mapper  # frees it before the next but one is created

        return self.reduce_partitions(
            lambda slices: reduce(self.map(lambda task: task(), generate_tasks(slices))), partitions
        )

    def _prefetch_results(
        self, function: Callable[[Item], Result], items: Sequence[Item]
    ) -> Iterator[Result]:
        """Map lazily, and compute each result while the caller uses the previous one.

        The work has a thread of its own, because `function` may wait for tasks of the pool.
        """
        if self.thread_count == 1 or not items:
            yield from map(function, items)
            return
        with ThreadPoolExecutor(1, initializer=self.backend.bind_thread) as thread:
            pending = deque([thread.submit(function, items[0])])
            for item in items[1:]:
                pending.append(thread.submit(function, item))
                yield pending.popleft().result()
            yield pending.popleft().result()

    def reduce_partitions(
        self,
        reduce: Callable[[list[Sequence[Item]]], Totals],
        partitions: Sequence[Sequence[Item]],
    ) -> Totals:
        """Reduce each rank's slices of `partitions`, and combine the ranks' totals. Collective.

        The totals are an array, which is summed; a list, which is concatenated in rank order; or
        a tuple or dataclass of these. If the rank count divides the partition count, totals that
        are kept per partition are bit-identical to those of a single process.
        """
        slices = [
            self.communicator.get_local_slice(items, index, len(partitions))
            for index, items in enumerate(partitions)
        ]
        totals = reduce(slices)
        self._combine_totals(totals)
        return totals

    def run_replicated(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Call `function` on every rank, and return the root's result on all. Collective.

        Different processors round differently, and ranks whose results diverged could go on to
        make different collective calls.
        """
        return self.broadcast_from_root(function(*arguments))

    def broadcast_from_root(self, value: Item) -> Item:
        """Return the root's `value` on every rank. Collective."""
        return self.communicator.broadcast_from_root(value)

    def _combine_totals(self, totals: Any) -> None:
        if isinstance(totals, list):
            totals[:] = self.communicator.gather_all(totals)
        elif isinstance(totals, tuple) or is_dataclass(totals):
            for member in totals if isinstance(totals, tuple) else vars(totals).values():
                self._combine_totals(member)
        elif self.rank_count > 1:
            self.communicator.allreduce_sum(host_totals := to_host(totals))
            if host_totals is not totals:
                totals[...] = get_backend(totals).to_device(host_totals)


def _initialize_pool_thread(backend: Backend, thread_state: local) -> None:
    backend.bind_thread()
    thread_state.is_in_pool = True


class SerialQueue:
    """Runs tasks one at a time, in the order of submission, without occupying an idle thread."""

    def __init__(self, pool: ThreadPoolExecutor | None, max_length: int) -> None:
        self._pool = pool
        self._max_length = max_length
        self._tasks: deque[Callable[[], object]] = deque()
        self._changed = Condition()
        self._error: BaseException | None = None

    def submit_task(self, task: Callable[[], object]) -> None:
        """Append `task`, after waiting for space. Without a pool, run it at once."""
        if self._pool is None:
            task()
            return
        self.wait_until_length(self._max_length)
        with self._changed:
            self._tasks.append(task)
            if len(self._tasks) == 1:
                self._pool.submit(self._run_tasks)

    def wait_until_length(self, max_length: int) -> None:
        """Wait until at most `max_length` tasks are unfinished, and raise the error of any task."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._tasks) <= max_length)
        if self._error:
            raise self._error

    def _run_tasks(self) -> None:
        has_tasks = True
        while has_tasks:
            try:
                self._tasks[0]()
            except BaseException as error:
                self._error = error
            with self._changed:
                self._tasks.popleft()
                has_tasks = bool(self._tasks)
                self._changed.notify()


@contextmanager
def create_executor(thread_count: int, communicator: Communicator) -> Iterator[Executor]:
    """Yield an executor. BLAS is limited to one thread, because every pool thread calls it."""
    with threadpool_limits(1), scipy.fft.set_workers(thread_count):
        yield Executor(thread_count, communicator)
