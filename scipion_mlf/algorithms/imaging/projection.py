"""Projection of maps by the central slice theorem."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import scipy.fft

from ..backend.arrays import get_backend
from ..backend.executor import Executor
from ..backend.kernels import Array
from .fourier import MAP_AXES, FourierSampling, VolumeGrid, crop_or_pad_axis
from .interpolation import extract_slices

# Very large maps have little signal in their outer shells, and get less padding to save memory.
_MAX_FULLY_PADDED_SIZE = 512  # voxels
_MIN_PADDING = 1.25


def get_projector_size(map_size: int, padding: float) -> int:
    """Return the edge of the padded maps, which has a fast FFT."""
    size = min(padding * map_size, max(_MAX_FULLY_PADDED_SIZE, _MIN_PADDING * map_size))
    return 2 * scipy.fft.next_fast_len(int(np.ceil(size / 2)), True)


@dataclass(frozen=True)
class Projector:
    """Extracts central slices from the oversampled spectra of M maps, by linear interpolation.

    Attributes
    ----------
    spectra : (M, z, y, x // 2 + 1) complex64
        Spectra of the zero-padded maps, after gridding correction.
    padding : float
        Oversampling factor, in Fourier voxels per shell.
    """

    spectra: Array
    padding: float

    @classmethod
    def from_maps(
        cls, maps: Array, padding: float = 2, executor: Executor | None = None
    ) -> Projector:
        """Create a projector for origin-first `maps` (M, z, y, x).

        Their grid must include every shell to be extracted; see `VolumeGrid.from_max_shell`.
        `padding` is rounded up to give a fast FFT size.
        """
        grid = VolumeGrid.from_maps(maps)
        size = get_projector_size(grid.size, padding)
        padding = size / grid.size
        envelope = grid.compute_interpolation_envelope(padding)
        shape = grid.with_size(size).spectrum_shape
        spectra = grid.backend.xp.empty((len(maps), *shape), np.complex64)
        fft = grid.backend.fft

        def transform_maps(block: slice) -> None:
            corrected = (maps[block] / envelope).astype(np.float32, copy=False)
            # Padding one axis at a time avoids transforming rows that are all zero.
            values = fft.rfft(crop_or_pad_axis(corrected, size, -1))
            for axis in MAP_AXES[-grid.dimensions : -1][::-1]:
                values = fft.fft(crop_or_pad_axis(values, size, axis), axis=axis, overwrite_x=True)
            spectra[block] = values

        executor = (executor or Executor()).limit_tasks(size**grid.dimensions // 4)
        executor.map_to_list(transform_maps, grid.divide_maps(len(maps)))
        return cls(spectra, padding)

    @property
    def flat_spectra_and_shape(self) -> tuple[Array, tuple[int, ...]]:
        """The flattened spectra (M, voxels) and the shape of one, as the kernels take them."""
        return self.spectra.reshape(len(self.spectra), -1), self.spectra.shape[1:]

    def extract_slices(
        self, volume_indices: Array, rotations: Array, sampling: FourierSampling, length: int = 0
    ) -> Array:
        """Return the Fourier coefficients of unshifted projections.

        Parameters
        ----------
        volume_indices : (N,) int
            Map of each projection.
        rotations : (N, 3, 3) float32
            Orientation of each projection.
        sampling : FourierSampling
            Frequencies to extract.
        length : int
            Number of leading coefficients, a multiple of `CHUNK`; 0 means all P.

        Returns
        -------
        (N, length or P) complex64
        """
        shape = len(volume_indices), 2 * (length or len(sampling))
        slices = get_backend(self.spectra).xp.empty(shape, np.float32)
        axes = rotations * np.float32(self.padding)
        indices = volume_indices.astype(np.intp)
        extract_slices(*self.flat_spectra_and_shape, indices, axes, sampling.points, slices)
        return slices.view(np.complex64)
