"""Random access to the images or volumes that a table names."""

from __future__ import annotations

import numpy as np

from ..algorithms.backend.kernels import Array
from ..errors import InputError
from .image_paths import FileResolver, parse_image_names
from .images import read_map
from .table import Table

MIN_BOX_SIZE, MAX_BOX_SIZE = 16, 2048


class ImageStacks:
    """The validated files of a table's rlnImageName column.

    Parameters
    ----------
    volumes
        Whether volumes are allowed. If so, and the first row names a cube, every row must.
    tilt_stacks
        Whether each row names a whole stack, which holds the tilt images of one subtomogram.

    Attributes
    ----------
    files
        The distinct files, in order of first appearance.
    file_indices, section_indices
        (N,) each row's index into `files`, and its index within that file, both from 0.
    box_sizes
        (N,) in pixels.
    dimensions
        2 for images and 3 for volumes.
    """

    def __init__(self, table: Table, volumes: bool = False, tilt_stacks: bool = False) -> None:
        names = table.get_strings("rlnImageName")
        numbers, file_indices, file_names = parse_image_names(names)
        self.file_indices = file_indices
        self.section_indices = numbers - 1
        self.files = FileResolver(table.path).open_files(file_names)
        for file in self.files:
            _, height, width = file.shape
            if height != width or not MIN_BOX_SIZE <= width <= MAX_BOX_SIZE:
                raise InputError(
                    f"{file.path}: its images are {width} x {height} pixels; "
                    f"give a square box of {MIN_BOX_SIZE} to {MAX_BOX_SIZE}"
                )
        depths, self.box_sizes, _ = np.array([file.shape for file in self.files])[file_indices].T
        is_whole_file = np.array(["@" not in name for name in names])
        if tilt_stacks:
            self.dimensions = 3
            table.validate_column("rlnImageName", is_whole_file, "a whole stack of tilt images")
            return
        is_cube = is_whole_file & (depths == self.box_sizes)
        self.dimensions = 3 if volumes and is_cube[0] else 2
        if self.dimensions == 3:
            table.validate_column("rlnImageName", is_cube, "a file that contains a cubic volume")
            return
        is_valid = (numbers >= 1) & (numbers <= depths) & ~(is_whole_file & (depths > 1))
        stack_size = depths[is_valid.argmin()]
        expected = f"NUMBER@FILE with a number from 1 to {stack_size}, the stack's size"
        table.validate_column("rlnImageName", is_valid, expected)

    @property
    def image_ids(self) -> Array:
        """(N,) integers that are equal for rows that name the same image."""
        return self.file_indices * (self.section_indices.max() + 1) + self.section_indices

    @property
    def header_pixel_sizes(self) -> Array:
        """(N,) in Å, and 0 where a file's header has none."""
        return np.array([file.pixel_size for file in self.files])[self.file_indices]

    def read_images(self, row_indices: Array) -> Array:
        """Return the float32 images or volumes of these rows, which must have one box size."""
        file_indices = self.file_indices[row_indices]
        if self.dimensions == 3:
            return np.array([read_map(self.files[index].path)[0] for index in file_indices])
        if np.all(file_indices == file_indices[0]):  # saves a copy
            return self.files[file_indices[0]].read_sections(self.section_indices[row_indices])
        box_size = self.box_sizes[row_indices[0]]
        images = np.empty((len(row_indices), box_size, box_size), np.float32)
        for index in np.unique(file_indices):
            is_in_file = file_indices == index
            images[is_in_file] = self.files[index].read_sections(
                self.section_indices[row_indices[is_in_file]]
            )
        return images
