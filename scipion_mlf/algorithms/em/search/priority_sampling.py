"""Weighted sampling without replacement (priority sampling; Duffield, Lund and Thorup 2007)."""

from __future__ import annotations

import numpy as np

from ...backend.kernels import Array, kernel
from ...backend.random_streams import ExponentialVariates

_MIN_LOG_THRESHOLD = np.float32(-1e30)  # finite, so that a log-weight of -inf does not give NaN


def sample_by_priority(
    log_weights: Array, count: int, variates: ExponentialVariates
) -> tuple[Array, Array]:
    """Sample `count` columns of each row of `log_weights` without replacement.

    An entry of weight w has the priority w / u, with u uniform on (0, 1). The `count` highest
    priorities are selected and the next one is the threshold τ. Dividing each selected weight by
    its inclusion probability min(1, w / τ) gives an unbiased estimate of any sum over the row.

    Parameters
    ----------
    log_weights : (B, M) float32
        Unnormalised log-weights.
    count
        Sample size. If it is at least M, all M columns are returned in their original order.
    variates
        At least M values of -log u for each row.

    Returns
    -------
    columns : (B, min(count, M)) int
        Selected columns, by descending priority.
    inclusion_probability : (B, min(count, M)) float32
    """
    if log_weights.shape[1] <= count:
        return np.indices(log_weights.shape)[1], np.ones(log_weights.shape, np.float32)
    columns = np.empty((len(log_weights), count + 1), np.intp)
    log_priorities = np.empty(columns.shape, np.float32)
    _select_top_priorities(log_weights, *variates, columns, log_priorities)
    log_threshold = np.maximum(log_priorities[:, count:], _MIN_LOG_THRESHOLD)
    log_ratios = np.take_along_axis(log_weights, columns[:, :count], 1) - log_threshold
    return columns[:, :count], np.exp(np.minimum(log_ratios, 0))


@kernel
def _select_top_priorities(
    log_weights: Array, stream: Array, offsets: Array, columns: Array, log_priorities: Array
) -> None:
    """Fill each row of `columns` and `log_priorities` in descending order, by insertion sort."""
    last_rank = columns.shape[1] - 1
    for n in range(len(columns)):
        row, exponentials = log_weights[n], stream[offsets[n] :]
        top_priorities, top_columns = log_priorities[n], columns[n]
        threshold = np.float32(0)
        for column in range(len(row)):
            priority = row[column] + exponentials[column]
            if column <= last_rank or priority > threshold:
                rank = min(column, last_rank)
                while rank > 0 and top_priorities[rank - 1] < priority:
                    top_priorities[rank] = top_priorities[rank - 1]
                    top_columns[rank] = top_columns[rank - 1]
                    rank -= 1
                top_priorities[rank], top_columns[rank] = priority, column
                threshold = top_priorities[min(column, last_rank)]
