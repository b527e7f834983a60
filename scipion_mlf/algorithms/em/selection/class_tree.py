"""The tree of class splits."""

from __future__ import annotations

from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class ClassTree:
    """Each class is identified by its path: "2/1/" is the first child of the root's second."""

    paths: list[str]  # one per class
    splitting_enabled: bool = True
    last_split_iteration: int = 0  # the first iteration that included the latest splits
    rejected_splits: list[str] = field(default_factory=list)  # paths not to split again

    @classmethod
    def from_class_count(cls, class_count: int) -> ClassTree:
        return cls([f"{label + 1}/" for label in range(class_count)] if class_count > 1 else [""])

    @classmethod
    def from_group_sizes(cls, class_counts: list[int]) -> ClassTree:
        """Return one level of groups, and below it one level of each group's classes."""
        roots = cls.from_class_count(len(class_counts)).paths
        children = (cls.from_class_count(count).paths for count in class_counts)
        return cls([root + path for root, paths in zip(roots, children) for path in paths])

    def split_classes(self, parents: list[int], iteration: int) -> ClassTree:
        """Append one class for each of `parents`; each parent becomes its own first child."""
        paths = [path + "1/" * (label in parents) for label, path in enumerate(self.paths)]
        for index, parent in enumerate(parents):
            paths.append(f"{self.paths[parent]}{parents[: index + 1].count(parent) + 1}/")
        return replace(self, paths=paths, last_split_iteration=iteration)

    def are_siblings(self, first: int, second: int) -> bool:
        return _get_parent(self.paths[first]) == _get_parent(self.paths[second])

    def merge_classes(self, targets: list[int]) -> ClassTree:
        """Merge class k into `targets[k]`, or remove it if that is -1.

        A node that is left with one descendant becomes that class, and its split is rejected.
        """
        paths = [path for label, path in enumerate(self.paths) if targets[label] == label]
        rejected_splits = list(self.rejected_splits)
        for removed in (path for label, path in enumerate(self.paths) if targets[label] != label):
            parent = _get_parent(removed)
            descendants = [path for path in paths if path.startswith(parent)]
            if len(descendants) == 1:
                paths[paths.index(descendants[0])] = parent
                rejected_splits.append(parent)
        return replace(self, paths=paths, rejected_splits=rejected_splits)


def _get_parent(path: str) -> str:
    return path[: path.rfind("/", 0, -1) + 1]
