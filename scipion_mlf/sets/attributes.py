"""Column-wise reading of a Scipion set, which is ten times faster than iterating its items."""

from __future__ import annotations

import sys
from typing import Any, Dict, Iterable, List

from pwem.objects import SetOfClasses
from pyworkflow.object import Set

Attributes = Dict[str, List[Any]]  # one value per item, by dotted attribute name

LOCATION = "_index", "_filename"
MICROGRAPH_NAME = "_coordinate._micName"
POSITION = "_coordinate._x", "_coordinate._y"
DEFOCUS = "_ctfModel._defocusU", "_ctfModel._defocusV", "_ctfModel._defocusAngle"
MATRIX = "_transform._matrix"

_FETCH_ROW_COUNT = 4096


def get_database(items: Set) -> tuple[Any, dict[str, str]]:
    """Return a non-empty set's database, and the SQL column of each stored attribute.

    Its connection also sees the items that are not committed yet.
    """
    database = items._getMapper().db
    sql_columns = {row["label_property"]: row["column_name"] for row in database.getClassRows()}
    del sql_columns["self"]
    return database, sql_columns


def read_attributes(
    items: Set, names: Iterable[str], where: str = "1", distinct: bool = False
) -> Attributes:
    """Return the attributes `names` of the enabled items, in order of id.

    `names` may include "id", and `where` is an SQL condition on it. An attribute that the set does
    not store is None for every item. With `distinct`, each combination of values is returned once.
    """
    attributes: Attributes = {name: [] for name in names}
    if not items.getSize():
        return attributes
    database, sql_columns = get_database(items)
    sql_columns["id"] = "id"
    selection = ", ".join(sql_columns.get(name, "NULL") for name in attributes)
    cursor = database.connection.execute(
        f"SELECT {'DISTINCT' if distinct else ''} {selection} FROM {database.tablePrefix}Objects "
        f"WHERE enabled AND ({where}) ORDER BY id"
    )
    while rows := cursor.fetchmany(_FETCH_ROW_COUNT):
        for (name, column), values in zip(attributes.items(), zip(*rows)):
            # File names and optics tables repeat in every row, so only one copy is kept.
            is_repeated_text = name != MATRIX and all(isinstance(value, str) for value in values)
            column.extend(map(sys.intern, values) if is_repeated_text else values)
    return attributes


def read_member_attributes(classes: SetOfClasses, names: Iterable[str]) -> Attributes:
    """Return `names` for the enabled members of the enabled classes, and their `_classId`."""
    attributes: Attributes = {name: [] for name in ("id", "_classId", *names)}
    for class_item in filter(SetOfClasses.isItemEnabled, classes):
        members = read_attributes(class_item, attributes)
        members["_classId"] = [class_item.getObjId()] * len(members["id"])
        for name, values in members.items():
            attributes[name] += values
    return attributes
