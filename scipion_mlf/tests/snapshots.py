"""Comparison with the interface snapshots, and extraction of the data stored by release 1353bf2."""

import tarfile


def extract_archive(path, directory):
    # The `filter` argument exists only in recent patch releases of Python 3.8 to 3.11.
    options = {"filter": "data"} if hasattr(tarfile, "data_filter") else {}
    with tarfile.open(path) as archive:
        archive.extractall(directory, **options)


def find_regressions(expected, actual, path=""):
    """Return a message for each part of the snapshot `expected` that `actual` lacks or changes.

    A dictionary may gain keys. A list may gain items only at its end, because positional arguments
    and Scipion's stored choices depend on the order. A string stands for a set of words separated
    by spaces, which may gain words, if its key ends in "names".
    """
    if isinstance(expected, dict) and isinstance(actual, dict):
        messages = [f"{path}/{key} is missing" for key in expected if key not in actual]
        for key in filter(actual.__contains__, expected):
            messages += find_regressions(expected[key], actual[key], f"{path}/{key}")
        return messages
    if path.endswith("names"):
        missing_names = sorted(set(expected.split()) - set(actual.split()))
        return [f"{path} lacks {name}" for name in missing_names]
    if isinstance(expected, list) and isinstance(actual, list) and expected:
        actual = actual[: len(expected)]
    return [] if actual == expected else [f"{path} is {actual!r}, expected {expected!r}"]


def join_names(names):
    return " ".join(sorted(set(names)))
