"""Operations on 3-vectors stored as tuples, which kernels keep in registers."""

from typing import Any

from ..backend.kernels import Array, kernel


@kernel
def get_row(matrix: Array, index: int) -> Any:
    return matrix[index, 0], matrix[index, 1], matrix[index, 2]


@kernel
def get_column(matrix: Array, index: int) -> Any:
    return matrix[0, index], matrix[1, index], matrix[2, index]


@kernel
def subtract_vectors(a: Any, b: Any) -> Any:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@kernel
def cross_product(a: Any, b: Any) -> Any:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@kernel
def dot_product(a: Any, b: Any) -> Any:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
