"""The jobs' results: the report as a dictionary, with the output files as arrays.

In the shapes, N is the number of rows of the output table, K of classes and R of components, and
n is the box size. Maps are (z, y, x) on the particles' grid, with the centre at index n // 2.
"""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict, Mapping, NamedTuple, TypeVar

from .data import PathLike

if TYPE_CHECKING:
    from .validation import Array

_Result = TypeVar("_Result", bound="JobResult")


class ParticlePoses(NamedTuple):
    """Each particle's pose, in RELION's convention.

    Attributes
    ----------
    euler_angles
        (N, 3): rot, tilt and psi in degrees.
    shifts
        (N, 2), or (N, 3) for volumes: the x, y and z offsets that centre each particle, in Å.
    """

    euler_angles: Array
    shifts: Array

    @property
    def rotation_matrices(self) -> Array:
        """(N, 3, 3): Rz(rot) Ry(tilt) Rz(psi), from image coordinates to map coordinates."""
        from .readers import compute_rotation_matrices

        return compute_rotation_matrices(self.euler_angles)


class JobResult(Dict[str, Any]):
    """A job's report, as the dictionary that report.json contains.

    A result is also the path of its output, so it can be passed to another job as particles or as
    a run. The arrays of the subclasses are read on first access and then cached.

    Attributes
    ----------
    path
        The absolute path of the output directory, or of the file that `convert` or `select` wrote.
    """

    def __init__(self, report: Mapping[str, Any], path: PathLike) -> None:
        super().__init__(report)
        self.path = Path(path).absolute()

    @classmethod
    def from_directory(cls: type[_Result], directory: PathLike) -> _Result:
        """Return the result of the finished run in `directory`."""
        from .readers import read_finished_report

        return cls(read_finished_report(Path(directory)), directory)

    def __fspath__(self) -> str:
        return str(self.path)

    def _read_array(self, file_name: str) -> Array:
        from .readers import read_array

        return read_array(self.path / file_name)

    def _read_optional_array(self, file_name: str) -> Array | None:
        return self._read_array(file_name) if (self.path / file_name).exists() else None

    def _read_numbered_maps(self, prefix: str, count: int | None = None) -> Array:
        """Return (count, n, n, n) from `prefix`_001.mrc onwards; by default, every such file."""
        from .readers import read_arrays

        count = count or len(list(self.path.glob(f"{prefix}_???.mrc"))) or 1
        numbers = range(1, count + 1)
        return read_arrays([self.path / f"{prefix}_{number:03d}.mrc" for number in numbers])


class ParticleResult(JobResult):
    """The result of a job that writes particles.star."""

    @property
    def table_path(self) -> Path:
        """The path of particles.star."""
        return self.path / "particles.star"

    @cached_property
    def poses(self) -> ParticlePoses:
        """The estimated poses, or the input's if the job does not align.

        Raises `InputError` if there are neither.
        """
        from .readers import read_poses

        has_volumes = self["job"] == "classify-subtomograms" or self.get("dimensions") == 3
        return ParticlePoses(*read_poses(self.table_path, 3 if has_volumes else 2))

    def read_column(self, label: str) -> Array:
        """Return the column `label` of particles.star, (N,), as integers, floats or strings."""
        from .readers import read_column

        return read_column(self.table_path, label)


class LabelResult(ParticleResult):
    """The result of `compare`, and the base of every result that assigns classes."""

    @cached_property
    def labels(self) -> Array:
        """(N,): each particle's class index from 0, which is its class number minus 1."""
        return self.read_column("rlnClassNumber") - 1


class PredictionResult(LabelResult):
    """The result of `predict`."""

    @cached_property
    def posteriors(self) -> Array:
        """(N, K): class probabilities, which are 0 or 1 for the classical methods."""
        return self._read_array("posteriors.npy")


class ClassificationResult(PredictionResult):
    """The result of a 2D or 3D classification or alignment."""

    @cached_property
    def maps(self) -> Array:
        """(K, n, n) class averages or (K, n, n, n) class maps, indexed by label."""
        averages = self._read_optional_array("classes.mrcs")
        if averages is not None:
            return averages
        return self._read_numbered_maps("class", len(self["classes"]))


class ClusteringResult(ClassificationResult):
    """The result of `cluster`, `som`, `spectra` or `assign`."""

    @cached_property
    def coordinates(self) -> Array:
        """(N, R): each particle's coordinate along each component or rotational harmonic."""
        return self._read_array("coordinates.npy")


class CovarianceResult(ClusteringResult):
    """The result of `covariance`."""

    @cached_property
    def mean_map(self) -> Array:
        """(n, n, n): the consensus map."""
        return self._read_array("map.mrc")

    @cached_property
    def eigenvolumes(self) -> Array:
        """(R, n, n, n): the principal components."""
        return self._read_numbered_maps("eigenvolume", len(self["components"]))

    @cached_property
    def series(self) -> Array:
        """(frames, n, n, n): maps at equal steps along one component."""
        return self._read_numbered_maps("series")

    @cached_property
    def trajectory(self) -> Array | None:
        """(frames, n, n, n): maps along the motion, or None if no motion was found."""
        return self._read_numbered_maps("trajectory") if self.get("motion") else None

    @cached_property
    def positions(self) -> Array | None:
        """(N, 1 or 2): each particle's position along the motion from 0 to 1, or None."""
        return self._read_optional_array("positions.npy")


class ConicalTiltResult(LabelResult):
    """The result of `conical_tilt`."""

    @cached_property
    def maps(self) -> dict[int, Array]:
        """The map (n, n, n) of each class that has enough tilt pairs, keyed by label."""
        numbers = [entry["number"] for entry in self["classes"]]
        return {number - 1: self._read_array(f"class_{number:03d}.mrc") for number in numbers}


class MsaResult(ParticleResult):
    """The result of `msa`."""

    @cached_property
    def coordinates(self) -> Array:
        """(N, R): each particle's coordinate along each eigenimage."""
        return self._read_array("coordinates.npy")

    @cached_property
    def eigenimages(self) -> Array:
        """(R, n, n), or (R, n, n, n) for volumes."""
        if self["dimensions"] == 2:
            return self._read_array("eigenimages.mrcs")
        return self._read_numbered_maps("eigenvolume")


class OccupancyResult(ParticleResult):
    """The result of `occupancy`. Its optional arrays are None if the site does not vary."""

    @cached_property
    def mean_map(self) -> Array:
        """(n, n, n): the map of all symmetry-expanded copies."""
        return self._read_array("map.mrc")

    @cached_property
    def posteriors(self) -> Array | None:
        """(N, sites): the probability that each site of each particle is occupied."""
        return self._read_optional_array("sites.npy")

    @cached_property
    def occupied_map(self) -> Array | None:
        """(n, n, n): the map of the copies, weighted by the probability of an occupied site."""
        return self._read_optional_array("filled.mrc")

    @cached_property
    def empty_map(self) -> Array | None:
        """(n, n, n): the map of the copies, weighted by the probability of an empty site."""
        return self._read_optional_array("empty.mrc")


class ReconstructionResult(JobResult):
    """The result of `reconstruct`."""

    @cached_property
    def map(self) -> Array:
        """(n, n, n): the map of all particles."""
        return self._read_array("map.mrc")

    @cached_property
    def half_maps(self) -> tuple[Array, Array]:
        """The maps (n, n, n) of the two half sets."""
        return self._read_array("map_half1.mrc"), self._read_array("map_half2.mrc")


class PostprocessResult(JobResult):
    """The result of `postprocess`."""

    @cached_property
    def sharpened_map(self) -> Array:
        """(n, n, n): the unmasked map, sharpened and filtered to its resolution."""
        return self._read_array("map_sharpened.mrc")

    @cached_property
    def mask(self) -> Array:
        """(n, n, n): the soft mask within which the resolution was measured."""
        return self._read_array("mask.mrc")

    @cached_property
    def local_resolution(self) -> Array:
        """(n, n, n): the resolution around each voxel, in Å."""
        return self._read_array("local_resolution.mrc")


class RefinementResult(ParticleResult, ReconstructionResult, PostprocessResult):
    """The result of `refine`. If it refined several classes, `class_results` has the arrays."""

    @cached_property
    def class_results(self) -> dict[int, RefinementResult]:
        """The result of each class by its number in the input; empty if there is a single map."""
        return {
            entry["number"]: RefinementResult.from_directory(self.path / entry["directory"])
            for entry in self.get("refined_classes", ())
        }


class VarianceResult(JobResult):
    """The result of `variance`."""

    @cached_property
    def mean_map(self) -> Array:
        """(n, n, n): the consensus map."""
        return self._read_array("map.mrc")

    @cached_property
    def variance_map(self) -> Array:
        """(n, n, n): the structural variance."""
        return self._read_array("variance.mrc")

    @cached_property
    def significance_map(self) -> Array:
        """(n, n, n): the variance in standard errors."""
        return self._read_array("significance.mrc")

    @cached_property
    def focus_mask(self) -> Array | None:
        """(n, n, n): a mask around the significant peaks, or None if there are none."""
        return self._read_optional_array("focus.mrc")


class ResidueFitResult(JobResult):
    """The result of `fit_residues`."""

    @property
    def model_path(self) -> Path:
        """The mmCIF file with the completed model, or with one model per search hit."""
        return self.path / "fitted.cif"
