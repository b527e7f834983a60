"""The Scipion object types that the plugin defines."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pwem.objects import EMObject
from pyworkflow.object import Integer, Pointer, String


class MlfCoordinates(EMObject):
    """The feature vectors of a set of images or volumes: MSA coordinates or rotational spectra.

    The vectors stay in the job's output directory. Projects store the names of the attributes.
    """

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        self._folder = String()
        self._kind = String()
        self._count = Integer()
        self._images = Pointer()

    def setSource(self, directory: Path, kind: str, coordinate_count: int, images: Pointer) -> None:
        """Refer to the job in `directory`. `kind` is the name that Scipion displays."""
        self._folder.set(str(directory))
        self._kind.set(kind)
        self._count.set(coordinate_count)
        self._images.copy(images)

    def getDirectory(self) -> Path:
        return Path(self._folder.get())

    def getImagesPointer(self) -> Pointer:
        return self._images

    def __str__(self) -> str:
        return f"{self._kind.get()} coordinates ({self._count.get()} per image)"
