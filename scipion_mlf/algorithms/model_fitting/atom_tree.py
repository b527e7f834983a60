"""Trees of atoms in internal coordinates, rooted at a residue's N, CA and C, and torsion priors."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ..backend.kernels import Array, kernel
from ..imaging.vector3 import cross_product, dot_product, get_row, subtract_vectors
from . import residue_library as library

ROOT_ATOM_NAMES = ("N", "CA", "C")
IDEAL_ROOT = np.array([[-0.523, 1.363, 0], [0, 0, 0], [1.525, 0, 0]])
_MIN_CHI_SIGMA = 11  # degrees; also the σ of every χ torsion but the last
_BROAD_CHI_SIGMA = 22  # degrees; a broader last torsion is also started on each side of its mean
_BACKBONE_TORSION_STEP = 30  # degrees


@dataclass(frozen=True)
class AtomTree:
    """A side chain or peptide unit of A atoms, with T rotatable torsions and S start conformers.

    Attributes
    ----------
    atom_names
        (A,), without the three root atoms.
    reference_atoms
        (A, 3) indices of the atoms that define each atom's position, the bonded one first. Indices
        0 to 2 are the root atoms.
    internal_coordinates
        (A, 3) bond length in Å, and bond angle and torsion in radians.
    rotatable_atoms
        (T,) indices into `atom_names` of the atoms whose torsions are variable.
    start_torsions, prior_means, prior_sigmas
        (S, T) in radians: each conformer's initial torsions and their Gaussian prior.
    prior_costs
        (S,) negative log of each prior's peak density, up to a constant.
    """

    atom_names: tuple[str, ...]
    reference_atoms: Array
    internal_coordinates: Array
    rotatable_atoms: Array
    start_torsions: Array
    prior_means: Array
    prior_sigmas: Array
    prior_costs: Array

    @classmethod
    def from_z_matrix(
        cls, z_matrix: str, starts: Array, means: Array, sigmas: Array, costs: Array
    ) -> AtomTree:
        """Parse a Z-matrix of `residue_library`; `starts`, `means` and `sigmas` are in degrees."""
        rows = [row.split() for row in z_matrix.split(",") if row]
        names = tuple(row[0] for row in rows)
        indices = [(ROOT_ATOM_NAMES + names).index(name) for row in rows for name in row[1:4]]
        references = np.array(indices, int).reshape(-1, 3)
        values = [float(token.replace("?", "0")) for row in rows for token in row[4:]]
        internal = np.reshape(values, (-1, 3))
        internal[:, 1:] = np.radians(internal[:, 1:])
        rotatable = np.flatnonzero([row[-1] == "?" for row in rows])
        starts, means, sigmas = map(np.radians, (starts, means, sigmas))
        return cls(names, references, internal, rotatable, starts, means, sigmas, costs)

    def build_coordinates(self, root: Array = IDEAL_ROOT) -> Array:
        """Return `root` (3, 3) and the atoms of the first start conformer, as (3 + A, 3)."""
        coordinates = np.vstack([root, np.zeros((len(self.atom_names), 3))])
        internal = self.internal_coordinates.copy()
        internal[self.rotatable_atoms, 2] = self.start_torsions[0]
        convert_to_cartesian(coordinates, self.reference_atoms, internal)
        return coordinates


@lru_cache
def get_side_chain_tree(residue_name: str) -> AtomTree:
    """Return the side chain of a three-letter code, with its rotamers as start conformers."""
    table = library.ROTAMERS.get(residue_name, "100 0")  # glycine and alanine have no χ torsion
    rotamers = np.array([row.split() for row in table.split(",")], float)
    means = rotamers[:, 1:-1]
    sigmas = np.full(means.shape, _MIN_CHI_SIGMA, float)
    sigmas[:, -1:] = np.maximum(rotamers[:, -1:], _MIN_CHI_SIGMA)
    costs = np.log(sigmas / _MIN_CHI_SIGMA).sum(axis=1) - np.log(rotamers[:, 0] / 100)
    broad = np.flatnonzero(rotamers[:, -1] > _BROAD_CHI_SIGMA)
    indices = np.r_[: len(rotamers), broad, broad]
    signs = np.repeat([0, -1, 1], [len(rotamers), len(broad), len(broad)])
    starts = means[indices]
    starts[:, -1:] += signs[:, None] * np.minimum(1.5 * sigmas[indices, -1:], 60)
    return AtomTree.from_z_matrix(
        library.SIDE_CHAINS[residue_name], starts, means[indices], sigmas[indices], costs[indices]
    )


@lru_cache
def get_peptide_tree(forward: bool) -> AtomTree:
    """Return the peptide unit to the next residue if `forward`, or else to the previous one.

    Its torsions are (ψ, φ) forward and (φ, ψ) backward. They belong to different residues, so
    their prior is the product of the Ramachandran distribution's marginals.
    """
    angles = np.arange(-180.0, 180, _BACKBONE_TORSION_STEP)
    phi, psi = np.meshgrid(angles, angles)
    probability = np.exp(-compute_ramachandran_cost(np.radians(phi), np.radians(psi), "ALA"))
    costs = -np.log(probability.mean(axis=0) * probability.mean(axis=1)[:, None]).ravel()
    starts = np.column_stack([psi.ravel(), phi.ravel()][:: 1 if forward else -1])
    z_matrix = library.NEXT_PEPTIDE if forward else library.PREVIOUS_PEPTIDE
    sigmas = np.full(starts.shape, 20.0)
    return AtomTree.from_z_matrix(z_matrix, starts, starts, sigmas, costs - costs.min())


def compute_ramachandran_cost(phi: Array, psi: Array, residue_name: str) -> Array:
    """Return the negative log of the unnormalised Ramachandran density at angles in radians.

    The density is a constant plus von Mises basins. Glycine also has each basin's mirror image.
    """
    probability = 0.05 if residue_name == "GLY" else 0.004
    basins = library.RAMACHANDRAN_BASINS[: 4 if residue_name == "PRO" else 5]
    for sign in (1, -1) if residue_name == "GLY" else (1,):
        for weight, phi_mean, phi_sigma, psi_mean, psi_sigma in basins:
            phi_term = (np.cos(sign * phi - np.radians(phi_mean)) - 1) / np.radians(phi_sigma) ** 2
            psi_term = (np.cos(sign * psi - np.radians(psi_mean)) - 1) / np.radians(psi_sigma) ** 2
            probability += weight * 400 / (phi_sigma * psi_sigma) * np.exp(phi_term + psi_term)
    return -np.log(probability)


def compute_torsion(a: Array, b: Array, c: Array, d: Array) -> Array:
    """Return the torsion a-b-c-d in radians. The coordinates (..., 3) are broadcast."""
    axis = normalize_vectors(c - b)
    first, second = np.cross(axis, a - b), np.cross(axis, d - c)
    return np.arctan2(np.sum(np.cross(first, second) * axis, -1), np.sum(first * second, -1))


def normalize_vectors(vectors: Array) -> Array:
    """Scale `vectors` (..., 3) to unit length."""
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)


@kernel
def convert_to_cartesian(xyz: Array, references: Array, internal: Array) -> None:
    """Fill `xyz[3:]` from an AtomTree's reference atoms and internal coordinates."""
    for k in range(len(references)):
        c = get_row(xyz, references[k, 0])
        b = get_row(xyz, references[k, 1])
        a = get_row(xyz, references[k, 2])
        axis = _normalize_vector(subtract_vectors(c, b))
        normal = _normalize_vector(cross_product(subtract_vectors(b, a), axis))
        binormal = cross_product(normal, axis)
        radial = internal[k, 0] * np.sin(internal[k, 1])
        axial = internal[k, 0] * np.cos(internal[k, 1])
        u, v = np.cos(internal[k, 2]), np.sin(internal[k, 2])
        for i in range(3):
            xyz[3 + k, i] = c[i] - axial * axis[i] + radial * (u * binormal[i] + v * normal[i])


@kernel
def _normalize_vector(vector: Any) -> Any:
    scale = 1 / np.sqrt(dot_product(vector, vector) + 1e-20)
    return vector[0] * scale, vector[1] * scale, vector[2] * scale
