"""The executor's maps on several threads."""

from scipion_mlf.algorithms.backend.executor import Executor


def test_tasks_that_map_on_their_own_executor_complete():
    executor = Executor(2)
    sums = executor.map_to_list(lambda count: sum(executor.map(abs, range(count))), range(6))
    assert sums == [0, 0, 1, 3, 6, 10]


def test_partitions_are_reduced_in_order_with_their_own_mappers():
    executor, created = Executor(3), []

    def create_mapper(index):
        created.append(index)
        offset = sum(executor.map(abs, [100 * index]))
        return lambda item: offset + item

    assert executor.map_reduce(create_mapper, [[1, 2], [], [3], [4]], list) == [1, 2, 203, 304]
    assert created == [0, 2, 3]
