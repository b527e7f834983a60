# Generated from the options by `python -m scipion_mlf.api.stub`. Do not edit.

from typing import Iterable, Literal, Sequence

from .data import MapLike, ParticleDataset, ParticlesLike, PathLike, VoxelMap
from .results import (
    ClassificationResult,
    ClusteringResult,
    ConicalTiltResult,
    CovarianceResult,
    JobResult,
    LabelResult,
    MsaResult,
    OccupancyResult,
    PostprocessResult,
    PredictionResult,
    ReconstructionResult,
    RefinementResult,
    ResidueFitResult,
    VarianceResult,
)

def demo(
    out: PathLike = "mlf_demo",
    *,
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> ClassificationResult:
    """Simulate particles in two states and some empty picks, and classify them.

    Parameters
    ----------
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    ClassificationResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def classify2d(
    particles: ParticlesLike,
    out: PathLike,
    *,
    classes: int | Literal["auto"] | None = None,
    mirrors: bool = False,
    reference: MapLike | Iterable[MapLike] = (),
    helical: bool = False,
    method: Literal["mlf", "mlf-2007", "gem", "white-noise"] = "mlf",
    gpu: int | Iterable[int] | str = (),
    defocus_groups: str | None = None,
    angular_step: float | None = None,
    shift_range: float | None = None,
    ssnr_damping: float = 1.0,
    prefilter_snr: float | None = None,
    iterations: int | None = None,
    max_resolution: float | None = None,
    scale: Literal["micrograph", "particle", "none"] = "micrograph",
    low_pass: float | None = None,
    scratch: PathLike | None = None,
    diameter: float | None = None,
    ignore_ctf: bool = False,
    phase_flipped: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> ClassificationResult:
    """Align particles and classify them in 2D.

    Parameters
    ----------
    particles : ParticlesLike
        Particles: a STAR, .xmd, .sel or .cs file, an image stack, or a run's output directory. May
        be a ParticleDataset or a job's result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    classes : int | Literal["auto"] | None
        Number of classes, from 1 to 1000. With auto, the number is determined from the data; with
        references it is their number, and the 2007 methods use 50.
    mirrors : bool
        Include mirrors. Allow a class to contain both a view and its mirror image.
    reference : MapLike | Iterable[MapLike]
        Reference averages. Initialise the classes from these images instead of random subsets. May
        be a 2D array or a stack on the particles' grid, or a VoxelMap with its own voxel size and
        origin.
    helical : bool
        Helical segments. Restrict each segment's in-plane angle to its filament's direction, with
        one polarity per filament. Only for mlf.
    method : Literal["mlf", "mlf-2007", "gem", "white-noise"]
        Method. mlf is recommended. The others are the fixed-grid algorithms as published in 2007.
        Default: mlf.
    gpu : int | Iterable[int] | str
        GPU IDs, from 0 to 1023. The CUDA GPUs to use, such as 0, or 0 1 for the MPI ranks of a node
        to take in turn. A process uses one GPU. Results then differ between runs by rounding
        errors. The GPU code has not yet run on a device; each run first checks it against the CPU.
        Only for mlf.
    defocus_groups : str | None
        Defocus groups. The number of groups, or the STAR column that identifies them. By default
        they are derived from the CTF parameters. Only for mlf-2007, gem, white-noise.
    angular_step : float | None
        Angular sampling, from 1 to 45 degrees. Step of the orientation grid. By default 5 in 2D and
        10 in 3D. Only for mlf-2007, gem, white-noise.
    shift_range : float | None
        Offset search range, from 0.01 to 1000 Å. Range of the translational search around the
        previous offset, by default 3 pixels. gem searches around the input offset, by default 6
        pixels. Only for mlf-2007, gem, white-noise.
    ssnr_damping : float
        SSNR damping, from 0.001 to 1. Multiplies the estimated spectral signal-to-noise ratio. A
        smaller factor limits the resolution more. Only for mlf-2007. Default: 1.0.
    prefilter_snr : float | None
        Wiener pre-filter SNR, from 0.001 to 1000000.0. Pre-filter the images with a Wiener filter
        for this signal-to-noise ratio. By default, the filter is the inverse of the CTF. Only for
        gem.
    iterations : int | None
        Maximum iterations, from 1 to 10000. The run stops earlier if it converges. By default 100,
        or 25 for the 2007 methods in 3D.
    max_resolution : float | None
        Resolution limit for alignment, from 0.1 to 1000 Å. Alignment and classification use no data
        beyond this resolution; the output maps are not limited by it. By default, 1/50 of the
        particle diameter.
    scale : Literal["micrograph", "particle", "none"]
        Intensity scale correction. Estimate one signal scale factor per micrograph, one per
        particle, or none. Only for mlf. Default: micrograph.
    low_pass : float | None
        Initial low-pass filter, from 0.1 to 1000 Å. The references are filtered to this resolution.
        By default, the smaller of 60 Å and 1/3 of the particle diameter; the fraction is 1/7 for
        point groups of order 12 or more, and 1/10 for 2D averages.
    scratch : PathLike | None
        Scratch directory. A directory on a fast local disk for the cache of Fourier-cropped images.
        By default, the output directory.
    diameter : float | None
        Particle diameter, from 1 to 100000 Å. Longest dimension of the particle, or the tube
        diameter of a filament. By default it is estimated from the images.
    ignore_ctf : bool
        Ignore CTF. Skip CTF correction, even if the input has a CTF.
    phase_flipped : bool
        Images are phase-flipped. Treat the images as phase-flipped although the input does not
        record it.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    ClassificationResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def classify3d(
    particles: ParticlesLike,
    out: PathLike,
    *,
    seeding: Literal["variance", "views"] = "variance",
    local_search: float | None = None,
    relax_symmetry: str = "C1",
    view_tilt: Sequence[float] = (0, 180),
    helix: Sequence[float] | None = None,
    helix_search: float = 3.0,
    reconstruction: Literal["fourier", "wlsart"] = "fourier",
    skip_motion: bool = False,
    expand: bool = False,
    reference: MapLike | Iterable[MapLike] = (),
    classes: int | Literal["auto"] | None = None,
    mask: MapLike | None = None,
    focus: MapLike | None = None,
    focus_sphere: Sequence[float] | None = None,
    keep_poses: bool = False,
    symmetry: str = "C1",
    method: Literal["mlf", "mlf-2007", "gem", "white-noise"] = "mlf",
    gpu: int | Iterable[int] | str = (),
    defocus_groups: str | None = None,
    angular_step: float | None = None,
    shift_range: float | None = None,
    ssnr_damping: float = 1.0,
    prefilter_snr: float | None = None,
    iterations: int | None = None,
    max_resolution: float | None = None,
    scale: Literal["micrograph", "particle", "none"] = "micrograph",
    low_pass: float | None = None,
    scratch: PathLike | None = None,
    diameter: float | None = None,
    ignore_ctf: bool = False,
    phase_flipped: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> ClassificationResult:
    """Align particles and classify them in 3D, from a reference map or ab initio.

    Parameters
    ----------
    particles : ParticlesLike
        Particles: a STAR, .xmd, .sel or .cs file, an image stack, or a run's output directory. May
        be a ParticleDataset or a job's result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    seeding : Literal["variance", "views"]
        Class initialisation. variance finds the classes in a subspace of the residual variance.
        views clusters the images of each viewing direction by k-means inside the projected focus
        mask; it requires skipping alignment and a focus, and creates 2 classes by default. Only for
        mlf. Default: variance.
    local_search : float | None
        Local angular search range, from 0.1 to 30 degrees. Align each particle only within this
        angle of its input orientation, and near its input origin. The maps keep the frame and hand
        of the input poses. No reference is required. Only for mlf.
    relax_symmetry : str
        Relax symmetry. The point group of a pseudo-symmetry that a ligand or subunit breaks. It is
        not imposed on the maps; each particle is scored at all poses that it relates. Only for mlf.
        Default: C1.
    view_tilt : Sequence[float]
        Tilt angle range, as (min, max), from 0 to 180 degrees. Limits the search to these angles
        between the beam and the map's z axis. Default: 0 180.
    helix : Sequence[float] | None
        Helical symmetry, as (twist, rise), from -180 to 10000. For helical segments: the initial
        twist in degrees, positive if right-handed, and rise in Å. Both are refined for each class.
        No reference is required. Only for mlf.
    helix_search : float
        Helical search range, from 0 to 20 percent. Range of the first search around the initial
        twist and rise. With 0, both are fixed. Only for mlf. Default: 3.0.
    reconstruction : Literal["fourier", "wlsart"]
        Reconstruction algorithm. fourier is direct Fourier inversion. wlsart is weighted least-
        squares ART with blob basis functions, which is slower. Only for mlf-2007, gem, white-noise.
        Default: fourier.
    skip_motion : bool
        Skip motion analysis. Do not run covariance on the particles of classes that form a
        continuum. By default, its results are written to the subdirectory motion.
    expand : bool
        Symmetry expansion. Replicate each particle at every symmetry-related pose and reconstruct
        in C1, so that the asymmetric units may differ. The output has one row per copy.
    reference : MapLike | Iterable[MapLike]
        Reference maps. One or more initial maps, with any box size, pixel size and greyscale.
        Without a reference, the run starts ab initio. May be a 3D array on the particles' grid, or
        a VoxelMap with its own voxel size and origin.
    classes : int | Literal["auto"] | None
        Number of classes, from 1 to 64. With auto, the number is determined from the data; with
        several references it is their number, and the 2007 methods use 4.
    mask : MapLike | None
        Solvent mask. A map that is 1 inside the particle and 0 in the solvent. May be a 3D array on
        the particles' grid, or a VoxelMap with its own voxel size and origin.
    focus : MapLike | None
        Focus mask. For focused classification: only the region where this mask is 1 distinguishes
        the classes. The output maps show the whole particle. Only for mlf. May be a 3D array on the
        particles' grid, or a VoxelMap with its own voxel size and origin.
    focus_sphere : Sequence[float] | None
        Focus sphere, as (x, y, z, radius), from -100000 to 100000 Å. A spherical focus mask, with
        its symmetry mates. Its coordinates are relative to the centre of the box. Only for mlf.
    keep_poses : bool
        Skip alignment. Classify the particles at their input poses. No reference is required. Only
        for mlf.
    symmetry : str
        Symmetry. Point group: Cn, Dn, T, O, I or I1 to I4. The symmetry axes are detected from the
        poses or the reference; without either, they follow RELION's convention. Default: C1.
    method : Literal["mlf", "mlf-2007", "gem", "white-noise"]
        Method. mlf is recommended. The others are the fixed-grid algorithms as published in 2007.
        Default: mlf.
    gpu : int | Iterable[int] | str
        GPU IDs, from 0 to 1023. The CUDA GPUs to use, such as 0, or 0 1 for the MPI ranks of a node
        to take in turn. A process uses one GPU. Results then differ between runs by rounding
        errors. The GPU code has not yet run on a device; each run first checks it against the CPU.
        Only for mlf.
    defocus_groups : str | None
        Defocus groups. The number of groups, or the STAR column that identifies them. By default
        they are derived from the CTF parameters. Only for mlf-2007, gem, white-noise.
    angular_step : float | None
        Angular sampling, from 1 to 45 degrees. Step of the orientation grid. By default 5 in 2D and
        10 in 3D. Only for mlf-2007, gem, white-noise.
    shift_range : float | None
        Offset search range, from 0.01 to 1000 Å. Range of the translational search around the
        previous offset, by default 3 pixels. gem searches around the input offset, by default 6
        pixels. Only for mlf-2007, gem, white-noise.
    ssnr_damping : float
        SSNR damping, from 0.001 to 1. Multiplies the estimated spectral signal-to-noise ratio. A
        smaller factor limits the resolution more. Only for mlf-2007. Default: 1.0.
    prefilter_snr : float | None
        Wiener pre-filter SNR, from 0.001 to 1000000.0. Pre-filter the images with a Wiener filter
        for this signal-to-noise ratio. By default, the filter is the inverse of the CTF. Only for
        gem.
    iterations : int | None
        Maximum iterations, from 1 to 10000. The run stops earlier if it converges. By default 100,
        or 25 for the 2007 methods in 3D.
    max_resolution : float | None
        Resolution limit for alignment, from 0.1 to 1000 Å. Alignment and classification use no data
        beyond this resolution; the output maps are not limited by it. By default, 1/50 of the
        particle diameter.
    scale : Literal["micrograph", "particle", "none"]
        Intensity scale correction. Estimate one signal scale factor per micrograph, one per
        particle, or none. Only for mlf. Default: micrograph.
    low_pass : float | None
        Initial low-pass filter, from 0.1 to 1000 Å. The references are filtered to this resolution.
        By default, the smaller of 60 Å and 1/3 of the particle diameter; the fraction is 1/7 for
        point groups of order 12 or more, and 1/10 for 2D averages.
    scratch : PathLike | None
        Scratch directory. A directory on a fast local disk for the cache of Fourier-cropped images.
        By default, the output directory.
    diameter : float | None
        Particle diameter, from 1 to 100000 Å. Longest dimension of the particle, or the tube
        diameter of a filament. By default it is estimated from the images.
    ignore_ctf : bool
        Ignore CTF. Skip CTF correction, even if the input has a CTF.
    phase_flipped : bool
        Images are phase-flipped. Treat the images as phase-flipped although the input does not
        record it.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    ClassificationResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def refine(
    particles: ParticlesLike,
    out: PathLike,
    *,
    reference: MapLike | Iterable[MapLike] = (),
    symmetry: str = "auto",
    mask: MapLike | None = None,
    merge_classes: bool = False,
    local_search: float | None = None,
    regularization: Literal["adaptive", "uniform"] = "adaptive",
    max_resolution: float | None = None,
    low_pass: float | None = None,
    helix: Sequence[float] | None = None,
    helix_search: float = 3.0,
    b_factor: float | None = None,
    gpu: int | Iterable[int] | str = (),
    iterations: int | None = None,
    scale: Literal["micrograph", "particle", "none"] = "micrograph",
    scratch: PathLike | None = None,
    diameter: float | None = None,
    ignore_ctf: bool = False,
    phase_flipped: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> RefinementResult:
    """Refine the map of each class with independent half sets, and post-process it.

    Parameters
    ----------
    particles : ParticlesLike
        Particles: a STAR, .xmd, .sel or .cs file, an image stack, or a run's output directory. May
        be a ParticleDataset or a job's result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    reference : MapLike | Iterable[MapLike]
        Reference map. The initial map, or one for each class, with any box size, pixel size and
        greyscale. Without it, the run starts from the input's poses. May be a 3D array on the
        particles' grid, or a VoxelMap with its own voxel size and origin.
    symmetry : str
        Symmetry. Point group: Cn, Dn, T, O, I or I1 to I4. With auto, it is that of the run that
        wrote the input, or else C1. The axes are detected from the reference or the poses. Default:
        auto.
    mask : MapLike | None
        Solvent mask. A soft mask that is 1 inside the particle, for the alignment and the FSC. By
        default, the FSC's mask is made from the refined map. May be a 3D array on the particles'
        grid, or a VoxelMap with its own voxel size and origin.
    merge_classes : bool
        Merge classes. Refine one map from the particles of all selected 3D classes, which must
        share a frame.
    local_search : float | None
        Local angular search range, from 0.1 to 30 degrees. Align each particle only within this
        angle of its input orientation, and near its input origin.
    regularization : Literal["adaptive", "uniform"]
        Regularisation. adaptive filters the alignment references by their local signal, which
        suppresses micelles and mobile parts. uniform filters them by the global FSC. Default:
        adaptive.
    max_resolution : float | None
        Resolution limit for alignment, from 0.1 to 1000 Å. Alignment uses no data beyond this
        resolution; the output maps are not limited by it. By default, alignment extends as far as
        the FSC of the half sets is significant.
    low_pass : float | None
        Initial low-pass filter, from 0.1 to 1000 Å. The initial map is filtered to this resolution,
        up to which the half sets are not independent. By default, a reference is filtered to the
        smaller of 60 Å and 1/3 of the particle diameter (1/7 for point groups of order 12 or more),
        and the map of the input poses to 1/7 of the diameter.
    helix : Sequence[float] | None
        Helical symmetry, as (twist, rise), from -180 to 10000. For helical segments: the initial
        twist in degrees, positive if right-handed, and rise in Å. Both are refined for each class.
        No reference is required.
    helix_search : float
        Helical search range, from 0 to 20 percent. Range of the first search around the initial
        twist and rise. With 0, both are fixed. Default: 3.0.
    b_factor : float | None
        Sharpening B-factor, from -2000 to 2000 Å². Negative values sharpen. By default it is fitted
        to the Guinier plot beyond 10 Å.
    gpu : int | Iterable[int] | str
        GPU IDs, from 0 to 1023. The CUDA GPUs to use, such as 0, or 0 1 for the MPI ranks of a node
        to take in turn. A process uses one GPU. Results then differ between runs by rounding
        errors. The GPU code has not yet run on a device; each run first checks it against the CPU.
    iterations : int | None
        Maximum iterations, from 1 to 10000. The run stops earlier if it converges. By default 100,
        or 25 for the 2007 methods in 3D.
    scale : Literal["micrograph", "particle", "none"]
        Intensity scale correction. Estimate one signal scale factor per micrograph, one per
        particle, or none. Default: micrograph.
    scratch : PathLike | None
        Scratch directory. A directory on a fast local disk for the cache of Fourier-cropped images.
        By default, the output directory.
    diameter : float | None
        Particle diameter, from 1 to 100000 Å. Longest dimension of the particle, or the tube
        diameter of a filament. By default it is estimated from the images.
    ignore_ctf : bool
        Ignore CTF. Skip CTF correction, even if the input has a CTF.
    phase_flipped : bool
        Images are phase-flipped. Treat the images as phase-flipped although the input does not
        record it.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    RefinementResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def postprocess(
    half_maps: Iterable[PathLike | VoxelMap],
    out: PathLike,
    *,
    mask: PathLike | VoxelMap | None = None,
    b_factor: float | None = None,
    pixel_size: float | None = None,
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> PostprocessResult:
    """Mask and sharpen a map, and measure its global, local and directional resolution.

    Parameters
    ----------
    half_maps : Iterable[PathLike | VoxelMap]
        The two unfiltered half maps of a gold-standard refinement. Each may be a VoxelMap.
    out : PathLike
        The output directory.
    mask : PathLike | VoxelMap | None
        Solvent mask. A soft mask that is 1 inside the particle. By default it is made from the half
        maps. May be a VoxelMap.
    b_factor : float | None
        Sharpening B-factor, from -2000 to 2000 Å². Negative values sharpen. By default it is fitted
        to the Guinier plot beyond 10 Å.
    pixel_size : float | None
        Calibrated pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the half maps and,
        in proportion, that of the mask.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    PostprocessResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def classify_subtomograms(
    volumes: ParticlesLike,
    out: PathLike,
    *,
    tomograms: PathLike | None = None,
    tilt_range: Sequence[float] | None = None,
    missing: Literal["wedge", "two-wedges", "cone", "none"] = "wedge",
    tilt_axis: float = 0.0,
    reference: MapLike | Iterable[MapLike] = (),
    classes: int | Literal["auto"] | None = None,
    mask: MapLike | None = None,
    focus: MapLike | None = None,
    focus_sphere: Sequence[float] | None = None,
    keep_poses: bool = False,
    symmetry: str = "C1",
    iterations: int | None = None,
    max_resolution: float | None = None,
    scale: Literal["micrograph", "particle", "none"] = "micrograph",
    low_pass: float | None = None,
    scratch: PathLike | None = None,
    diameter: float | None = None,
    ignore_ctf: bool = False,
    phase_flipped: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> ClassificationResult:
    """Align and classify subtomograms that have a missing wedge or cone.

    Parameters
    ----------
    volumes : ParticlesLike
        Subtomograms: a STAR file of volumes or 2D tilt stacks, an optimisation set, or a directory
        of cubic volumes. May be a ParticleDataset or a job's result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    tomograms : PathLike | None
        Tomograms. RELION's tomograms.star, which 2D tilt stacks need. By default it is the one that
        the optimisation set beside the particles names.
    tilt_range : Sequence[float] | None
        Tilt range, as (min, max), from -90 to 90 degrees. Used for volumes that have neither their
        own range nor a 3D CTF. By default it is estimated from the volumes.
    missing : Literal["wedge", "two-wedges", "cone", "none"]
        Missing region. wedge is for single-axis, two-wedges for dual-axis and cone for conical tilt
        series. The beam is along z. Default: wedge.
    tilt_axis : float
        Tilt axis angle, from -180 to 180 degrees. Measured from y towards x. Default: 0.0.
    reference : MapLike | Iterable[MapLike]
        Reference maps. One or more initial maps, with any box size, pixel size and greyscale.
        Without a reference, the run starts ab initio. May be a 3D array on the particles' grid, or
        a VoxelMap with its own voxel size and origin.
    classes : int | Literal["auto"] | None
        Number of classes, from 1 to 64. With auto, the number is determined from the data; with
        several references it is their number, and the 2007 methods use 4.
    mask : MapLike | None
        Solvent mask. A map that is 1 inside the particle and 0 in the solvent. May be a 3D array on
        the particles' grid, or a VoxelMap with its own voxel size and origin.
    focus : MapLike | None
        Focus mask. For focused classification: only the region where this mask is 1 distinguishes
        the classes. The output maps show the whole particle. May be a 3D array on the particles'
        grid, or a VoxelMap with its own voxel size and origin.
    focus_sphere : Sequence[float] | None
        Focus sphere, as (x, y, z, radius), from -100000 to 100000 Å. A spherical focus mask, with
        its symmetry mates. Its coordinates are relative to the centre of the box.
    keep_poses : bool
        Skip alignment. Classify the particles at their input poses. No reference is required.
    symmetry : str
        Symmetry. Point group: Cn, Dn, T, O, I or I1 to I4. The symmetry axes are detected from the
        poses or the reference; without either, they follow RELION's convention. Default: C1.
    iterations : int | None
        Maximum iterations, from 1 to 10000. The run stops earlier if it converges. By default 100,
        or 25 for the 2007 methods in 3D.
    max_resolution : float | None
        Resolution limit for alignment, from 0.1 to 1000 Å. Alignment and classification use no data
        beyond this resolution; the output maps are not limited by it. By default, 1/50 of the
        particle diameter.
    scale : Literal["micrograph", "particle", "none"]
        Intensity scale correction. Estimate one signal scale factor per micrograph, one per
        particle, or none. Default: micrograph.
    low_pass : float | None
        Initial low-pass filter, from 0.1 to 1000 Å. The references are filtered to this resolution.
        By default, the smaller of 60 Å and 1/3 of the particle diameter; the fraction is 1/7 for
        point groups of order 12 or more, and 1/10 for 2D averages.
    scratch : PathLike | None
        Scratch directory. A directory on a fast local disk for the cache of Fourier-cropped images.
        By default, the output directory.
    diameter : float | None
        Particle diameter, from 1 to 100000 Å. Longest dimension of the particle, or the tube
        diameter of a filament. By default it is estimated from the images.
    ignore_ctf : bool
        Ignore CTF. Skip CTF correction, even if the input has a CTF.
    phase_flipped : bool
        Images are phase-flipped. Treat the images as phase-flipped although the input does not
        record it.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    ClassificationResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def conical_tilt(
    tilted: ParticlesLike,
    out: PathLike,
    *,
    untilted: ParticlesLike | None = None,
    tilt: float | None = None,
    tilt_axes: Sequence[float] = (0, 0),
    scratch: PathLike | None = None,
    diameter: float | None = None,
    ignore_ctf: bool = False,
    phase_flipped: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> ConicalTiltResult:
    """Reconstruct a map for each 2D class of untilted images by random conical tilt.

    Parameters
    ----------
    tilted : ParticlesLike
        The tilted particles, in any supported format. May be a ParticleDataset or a job's result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    untilted : ParticlesLike | None
        Untilted classes. The particles.star of a 2D classification, in the same row order as the
        tilted particles. Required. May be a ParticleDataset or a job's result.
    tilt : float | None
        Tilt angle, from -80 to 80 degrees. Used if the table has no rlnMicrographTiltAngle. Its
        sign sets the maps' handedness.
    tilt_axes : Sequence[float]
        Tilt axis angles, as (untilted, tilted), from -360 to 360 degrees. Angle of the tilt axis in
        each micrograph of a pair, from y towards x. Used if the tables have no mlfTiltAxis.
        Default: 0 0.
    scratch : PathLike | None
        Scratch directory. A directory on a fast local disk for the cache of Fourier-cropped images.
        By default, the output directory.
    diameter : float | None
        Particle diameter, from 1 to 100000 Å. Longest dimension of the particle, or the tube
        diameter of a filament. By default it is estimated from the images.
    ignore_ctf : bool
        Ignore CTF. Skip CTF correction, even if the input has a CTF.
    phase_flipped : bool
        Images are phase-flipped. Treat the images as phase-flipped although the input does not
        record it.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    ConicalTiltResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def reconstruct(
    particles: ParticlesLike,
    out: PathLike,
    *,
    reconstruction: Literal["fourier", "wlsart"] = "fourier",
    symmetry: str = "C1",
    diameter: float | None = None,
    ignore_ctf: bool = False,
    phase_flipped: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> ReconstructionResult:
    """Reconstruct a map and its half maps from particles at their input poses.

    Parameters
    ----------
    particles : ParticlesLike
        Particles: a STAR, .xmd, .sel or .cs file, an image stack, or a run's output directory. May
        be a ParticleDataset or a job's result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    reconstruction : Literal["fourier", "wlsart"]
        Reconstruction algorithm. fourier is direct Fourier inversion. wlsart is weighted least-
        squares ART with blob basis functions, which is slower. Default: fourier.
    symmetry : str
        Symmetry. Point group: Cn, Dn, T, O, I or I1 to I4. The symmetry axes are detected from the
        poses or the reference; without either, they follow RELION's convention. Default: C1.
    diameter : float | None
        Particle diameter, from 1 to 100000 Å. Longest dimension of the particle, or the tube
        diameter of a filament. By default it is estimated from the images.
    ignore_ctf : bool
        Ignore CTF. Skip CTF correction, even if the input has a CTF.
    phase_flipped : bool
        Images are phase-flipped. Treat the images as phase-flipped although the input does not
        record it.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    ReconstructionResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def variance(
    particles: ParticlesLike,
    out: PathLike,
    *,
    method: Literal["direct", "bootstrap"] = "direct",
    resamples: int = 500,
    keep_resamples: bool = False,
    expand: bool = False,
    symmetry: str = "C1",
    scratch: PathLike | None = None,
    diameter: float | None = None,
    ignore_ctf: bool = False,
    phase_flipped: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> VarianceResult:
    """Compute a 3D variance map from particles at their input poses.

    Parameters
    ----------
    particles : ParticlesLike
        Particles: a STAR, .xmd, .sel or .cs file, an image stack, or a run's output directory. May
        be a ParticleDataset or a job's result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    method : Literal["direct", "bootstrap"]
        Method. direct uses each image's residual, and is faster and more sensitive. bootstrap
        compares reconstructions from resampled particles. Default: direct.
    resamples : int
        Bootstrap maps, from 50 to 10000. Minimum number of resampled reconstructions. More of them
        reveal weaker variance. Only for bootstrap. Default: 500.
    keep_resamples : bool
        Save bootstrap maps. Also write the resampled reconstructions and their three leading
        eigenvolumes. Only for bootstrap.
    expand : bool
        Symmetry expansion. Replicate each particle at every symmetry-related pose and reconstruct
        in C1, so that the asymmetric units may differ. The output has one row per copy.
    symmetry : str
        Symmetry. Point group: Cn, Dn, T, O, I or I1 to I4. The symmetry axes are detected from the
        poses or the reference; without either, they follow RELION's convention. Default: C1.
    scratch : PathLike | None
        Scratch directory. A directory on a fast local disk for the cache of Fourier-cropped images.
        By default, the output directory.
    diameter : float | None
        Particle diameter, from 1 to 100000 Å. Longest dimension of the particle, or the tube
        diameter of a filament. By default it is estimated from the images.
    ignore_ctf : bool
        Ignore CTF. Skip CTF correction, even if the input has a CTF.
    phase_flipped : bool
        Images are phase-flipped. Treat the images as phase-flipped although the input does not
        record it.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    VarianceResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def covariance(
    particles: ParticlesLike,
    out: PathLike,
    *,
    components: int | Literal["auto"] | None = None,
    classes: int | Literal["auto"] | None = None,
    focus: MapLike | None = None,
    series: int = 1,
    max_resolution: float | None = None,
    method: Literal["low-rank", "dense"] = "low-rank",
    frames: int = 20,
    keep_poses: bool = False,
    expand: bool = False,
    symmetry: str = "C1",
    scratch: PathLike | None = None,
    diameter: float | None = None,
    ignore_ctf: bool = False,
    phase_flipped: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> CovarianceResult:
    """Find the principal components of 3D variability, with any continuous motion or classes.

    Parameters
    ----------
    particles : ParticlesLike
        Particles: a STAR, .xmd, .sel or .cs file, an image stack, or a run's output directory. May
        be a ParticleDataset or a job's result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    components : int | Literal["auto"] | None
        Number of components, from 1 to 32. Number of eigenvolumes to estimate. With auto, as many
        as raise the likelihood of held-out particles, up to 32.
    classes : int | Literal["auto"] | None
        Number of classes, from 1 to 50. With auto, the number of components above the noise level,
        plus one; for a continuous motion, at most five segments.
    focus : MapLike | None
        Focus mask. Restricts the variability to the region where this mask is 1. May be a 3D array
        on the particles' grid, or a VoxelMap with its own voxel size and origin.
    series : int
        Component for volume series, from 1 to 32. The volume series follows the component with this
        number. Default: 1.
    max_resolution : float | None
        Resolution limit, from 0.1 to 1000 Å. Resolution of the mean map; the eigenvolumes extend
        25% further in spatial frequency. By default, 1/16 of the particle diameter.
    method : Literal["low-rank", "dense"]
        Method. low-rank estimates the leading components only. dense estimates the full covariance
        of 64 blob basis functions, so it suits a small focus mask. Default: low-rank.
    frames : int
        Trajectory maps, from 2 to 60. Number of maps along a continuous motion. Default: 20.
    keep_poses : bool
        Keep input poses. Do not refine each pose against the particle's own conformation along a
        continuous motion. Symmetry-expanded copies always keep their poses.
    expand : bool
        Symmetry expansion. Replicate each particle at every symmetry-related pose and reconstruct
        in C1, so that the asymmetric units may differ. The output has one row per copy.
    symmetry : str
        Symmetry. Point group: Cn, Dn, T, O, I or I1 to I4. The symmetry axes are detected from the
        poses or the reference; without either, they follow RELION's convention. Default: C1.
    scratch : PathLike | None
        Scratch directory. A directory on a fast local disk for the cache of Fourier-cropped images.
        By default, the output directory.
    diameter : float | None
        Particle diameter, from 1 to 100000 Å. Longest dimension of the particle, or the tube
        diameter of a filament. By default it is estimated from the images.
    ignore_ctf : bool
        Ignore CTF. Skip CTF correction, even if the input has a CTF.
    phase_flipped : bool
        Images are phase-flipped. Treat the images as phase-flipped although the input does not
        record it.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    CovarianceResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def occupancy(
    particles: ParticlesLike,
    out: PathLike,
    *,
    focus: MapLike | None = None,
    focus_sphere: Sequence[float] | None = None,
    local_search: bool = False,
    subparticles: Literal["subtracted", "plain", "none"] = "subtracted",
    window: float | None = None,
    decoy: MapLike | None = None,
    max_resolution: float | None = None,
    symmetry: str = "C1",
    scratch: PathLike | None = None,
    diameter: float | None = None,
    ignore_ctf: bool = False,
    phase_flipped: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> OccupancyResult:
    """Estimate the occupancy of a binding site and its symmetry mates at the input poses.

    Parameters
    ----------
    particles : ParticlesLike
        Particles: a STAR, .xmd, .sel or .cs file, an image stack, or a run's output directory. May
        be a ParticleDataset or a job's result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    focus : MapLike | None
        Site mask. A mask that is 1 at one binding site of the ligand or subunit. Required, unless a
        site sphere is given. May be a 3D array on the particles' grid, or a VoxelMap with its own
        voxel size and origin.
    focus_sphere : Sequence[float] | None
        Site sphere, as (x, y, z, radius), from -100000 to 100000 Å. A sphere around one binding
        site, instead of a site mask. Its coordinates are relative to the centre of the box.
    local_search : bool
        Local alignment. Align each site within a few degrees. For a flexible subunit that is large
        enough to align.
    subparticles : Literal["subtracted", "plain", "none"]
        Sub-particles. Extract a re-centred sub-particle at every site, with or without signal
        subtraction of the rest of the particle. Default: subtracted.
    window : float | None
        Sub-particle box size, from 1 to 100000 Å. By default, twice the diameter of the site mask.
    decoy : MapLike | None
        Control mask. A negative control: a region where nothing binds. By default, the site mask is
        moved to a comparable position. May be a 3D array on the particles' grid, or a VoxelMap with
        its own voxel size and origin.
    max_resolution : float | None
        Resolution limit, from 0.1 to 1000 Å. Resolution of the mean map; the sites are measured 25%
        further in spatial frequency. By default, 1/25 of the particle diameter.
    symmetry : str
        Symmetry. Point group: Cn, Dn, T, O, I or I1 to I4. The symmetry axes are detected from the
        poses or the reference; without either, they follow RELION's convention. Default: C1.
    scratch : PathLike | None
        Scratch directory. A directory on a fast local disk for the cache of Fourier-cropped images.
        By default, the output directory.
    diameter : float | None
        Particle diameter, from 1 to 100000 Å. Longest dimension of the particle, or the tube
        diameter of a filament. By default it is estimated from the images.
    ignore_ctf : bool
        Ignore CTF. Skip CTF correction, even if the input has a CTF.
    phase_flipped : bool
        Images are phase-flipped. Treat the images as phase-flipped although the input does not
        record it.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    OccupancyResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def align2d(
    images: ParticlesLike,
    out: PathLike,
    *,
    method: Literal["align", "centre"] = "align",
    reference: MapLike | Iterable[MapLike] = (),
    mirrors: bool = False,
    iterations: int = 10,
    max_resolution: float | None = None,
    diameter: float | None = None,
    ignore_ctf: bool = False,
    phase_flipped: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> ClassificationResult:
    """Centre images, or align them by cross-correlation with or without references.

    Parameters
    ----------
    images : ParticlesLike
        Particles, in any supported format. May be a ParticleDataset or a job's result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    method : Literal["align", "centre"]
        Method. align estimates rotations and shifts. centre estimates only shifts. Default: align.
    reference : MapLike | Iterable[MapLike]
        Reference averages. Each reference initialises one class. Without references, the images are
        aligned to their own average. Only for align. May be a 2D array or a stack on the particles'
        grid, or a VoxelMap with its own voxel size and origin.
    mirrors : bool
        Include mirrors. Allow a class to contain both a view and its mirror image.
    iterations : int
        Maximum iterations, from 1 to 1000. With 1, the images are aligned only to the input
        references. Default: 10.
    max_resolution : float | None
        Resolution limit, from 0.1 to 1000 Å. Images are compared up to this resolution; the class
        averages are not limited by it. By default, 1/12 of the particle diameter.
    diameter : float | None
        Particle diameter, from 1 to 100000 Å. Longest dimension of the particle, or the tube
        diameter of a filament. By default it is estimated from the images.
    ignore_ctf : bool
        Ignore CTF. Skip CTF correction, even if the input has a CTF.
    phase_flipped : bool
        Images are phase-flipped. Treat the images as phase-flipped although the input does not
        record it.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    ClassificationResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def msa(
    images: ParticlesLike,
    out: PathLike,
    *,
    components: int = 25,
    metric: Literal["modulation", "euclidean", "chi-square"] = "modulation",
    mask: MapLike | None = None,
    max_resolution: float | None = None,
    diameter: float | None = None,
    ignore_ctf: bool = False,
    phase_flipped: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> MsaResult:
    """Compute the eigenimages of aligned images or volumes, and each one's coordinates (MSA).

    Parameters
    ----------
    images : ParticlesLike
        Aligned particles, or volumes in a table or a directory. May be a ParticleDataset or a job's
        result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    components : int
        Number of components, from 1 to 500. Number of eigenimages to compute. Default: 25.
    metric : Literal["modulation", "euclidean", "chi-square"]
        Metric. modulation down-weights images and pixels of high power. chi-square treats the pixel
        values as counts. Default: modulation.
    mask : MapLike | None
        Mask. Only pixels where the mask is 1 are analysed. By default, a circle of the particle
        diameter. May be a 2D or 3D array on the particles' grid, or a VoxelMap with its own voxel
        size and origin.
    max_resolution : float | None
        Resolution limit, from 0.1 to 1000 Å. Images are compared up to this resolution; the class
        averages are not limited by it. By default, 1/12 of the particle diameter.
    diameter : float | None
        Particle diameter, from 1 to 100000 Å. Longest dimension of the particle, or the tube
        diameter of a filament. By default it is estimated from the images.
    ignore_ctf : bool
        Ignore CTF. Skip CTF correction, even if the input has a CTF.
    phase_flipped : bool
        Images are phase-flipped. Treat the images as phase-flipped although the input does not
        record it.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    MsaResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def cluster(
    images: ParticlesLike,
    out: PathLike,
    *,
    classes: int = 10,
    method: Literal["ward", "divisive", "kmeans"] = "ward",
    rounds: int = 0,
    components: int = 15,
    eigenimages: int | Iterable[int] | str = (),
    leave_out: int | Iterable[int] | str = (),
    metric: Literal["modulation", "euclidean", "chi-square"] = "modulation",
    mask: MapLike | None = None,
    max_resolution: float | None = None,
    diameter: float | None = None,
    ignore_ctf: bool = False,
    phase_flipped: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> ClusteringResult:
    """Cluster aligned images, volumes or their MSA coordinates into classes.

    Parameters
    ----------
    images : ParticlesLike
        Aligned particles, volumes, or the output directory of an msa or spectra run. May be a
        ParticleDataset or a job's result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    classes : int
        Number of classes, from 1 to 999. If the input is a finished ward run, its dendrogram is cut
        at this number. Default: 10.
    method : Literal["ward", "divisive", "kmeans"]
        Method. ward is agglomerative clustering, followed by reassignment of single images.
        divisive splits the whole set recursively. Default: ward.
    rounds : int
        Alignment rounds, from 0 to 100. Number of cycles of alignment to the current class
        averages, MSA and clustering. Default: 0.
    components : int
        Number of components, from 1 to 500. Number of eigenimages to compute if the input has no
        coordinates. Default: 15.
    eigenimages : int | Iterable[int] | str
        Eigenimages to use, from 1 to 500. Eigenimage numbers, or harmonic orders for rotational
        spectra. By default, all.
    leave_out : int | Iterable[int] | str
        Eigenimages to exclude, from 1 to 500. Numbers of the eigenimages whose coordinates are
        ignored.
    metric : Literal["modulation", "euclidean", "chi-square"]
        Metric. modulation down-weights images and pixels of high power. chi-square treats the pixel
        values as counts. Default: modulation.
    mask : MapLike | None
        Mask. Only pixels where the mask is 1 are analysed. By default, a circle of the particle
        diameter. May be a 2D or 3D array on the particles' grid, or a VoxelMap with its own voxel
        size and origin.
    max_resolution : float | None
        Resolution limit, from 0.1 to 1000 Å. Images are compared up to this resolution; the class
        averages are not limited by it. By default, 1/12 of the particle diameter.
    diameter : float | None
        Particle diameter, from 1 to 100000 Å. Longest dimension of the particle, or the tube
        diameter of a filament. By default it is estimated from the images.
    ignore_ctf : bool
        Ignore CTF. Skip CTF correction, even if the input has a CTF.
    phase_flipped : bool
        Images are phase-flipped. Treat the images as phase-flipped although the input does not
        record it.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    ClusteringResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def cl2d(
    images: ParticlesLike,
    out: PathLike,
    *,
    classes: int = 16,
    mirrors: bool = False,
    iterations: int = 10,
    max_resolution: float | None = None,
    diameter: float | None = None,
    ignore_ctf: bool = False,
    phase_flipped: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> ClassificationResult:
    """Align and classify images by CL2D: hierarchical class splitting with correntropy.

    Parameters
    ----------
    images : ParticlesLike
        Particles, in any supported format. May be a ParticleDataset or a job's result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    classes : int
        Number of classes, from 1 to 999. Number of classes at the last level. Default: 16.
    mirrors : bool
        Include mirrors. Allow a class to contain both a view and its mirror image.
    iterations : int
        Maximum iterations, from 1 to 1000. Applies to each level of the hierarchy. Default: 10.
    max_resolution : float | None
        Resolution limit, from 0.1 to 1000 Å. Images are compared up to this resolution; the class
        averages are not limited by it. By default, 1/12 of the particle diameter.
    diameter : float | None
        Particle diameter, from 1 to 100000 Å. Longest dimension of the particle, or the tube
        diameter of a filament. By default it is estimated from the images.
    ignore_ctf : bool
        Ignore CTF. Skip CTF correction, even if the input has a CTF.
    phase_flipped : bool
        Images are phase-flipped. Treat the images as phase-flipped although the input does not
        record it.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    ClassificationResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def som(
    images: ParticlesLike,
    out: PathLike,
    *,
    grid: str = "10x5",
    method: Literal["kerdensom", "kohonen"] = "kerdensom",
    components: int = 15,
    eigenimages: int | Iterable[int] | str = (),
    leave_out: int | Iterable[int] | str = (),
    metric: Literal["modulation", "euclidean", "chi-square"] = "modulation",
    mask: MapLike | None = None,
    max_resolution: float | None = None,
    diameter: float | None = None,
    ignore_ctf: bool = False,
    phase_flipped: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> ClusteringResult:
    """Arrange images, volumes, spectra or MSA coordinates on a self-organising map.

    Parameters
    ----------
    images : ParticlesLike
        Aligned particles, volumes, or the output directory of an msa or spectra run. May be a
        ParticleDataset or a job's result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    grid : str
        Grid size. Number of columns and rows of the map. Default: 10x5.
    method : Literal["kerdensom", "kohonen"]
        Method. kerdensom fits a smooth kernel density estimate. kohonen updates the map online, one
        image at a time. Default: kerdensom.
    components : int
        Number of components, from 1 to 500. Number of eigenimages to compute if the input has no
        coordinates. Default: 15.
    eigenimages : int | Iterable[int] | str
        Eigenimages to use, from 1 to 500. Eigenimage numbers, or harmonic orders for rotational
        spectra. By default, all.
    leave_out : int | Iterable[int] | str
        Eigenimages to exclude, from 1 to 500. Numbers of the eigenimages whose coordinates are
        ignored.
    metric : Literal["modulation", "euclidean", "chi-square"]
        Metric. modulation down-weights images and pixels of high power. chi-square treats the pixel
        values as counts. Default: modulation.
    mask : MapLike | None
        Mask. Only pixels where the mask is 1 are analysed. By default, a circle of the particle
        diameter. May be a 2D or 3D array on the particles' grid, or a VoxelMap with its own voxel
        size and origin.
    max_resolution : float | None
        Resolution limit, from 0.1 to 1000 Å. Images are compared up to this resolution; the class
        averages are not limited by it. By default, 1/12 of the particle diameter.
    diameter : float | None
        Particle diameter, from 1 to 100000 Å. Longest dimension of the particle, or the tube
        diameter of a filament. By default it is estimated from the images.
    ignore_ctf : bool
        Ignore CTF. Skip CTF correction, even if the input has a CTF.
    phase_flipped : bool
        Images are phase-flipped. Treat the images as phase-flipped although the input does not
        record it.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    ClusteringResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def spectra(
    images: ParticlesLike,
    out: PathLike,
    *,
    highest_order: int = 15,
    max_resolution: float | None = None,
    diameter: float | None = None,
    ignore_ctf: bool = False,
    phase_flipped: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> ClusteringResult:
    """Compute the rotational power spectra of images, and classify them by symmetry order.

    Parameters
    ----------
    images : ParticlesLike
        Particles, in any supported format. May be a ParticleDataset or a job's result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    highest_order : int
        Highest harmonic, from 3 to 60. Highest rotational order in the spectra. Default: 15.
    max_resolution : float | None
        Resolution limit, from 0.1 to 1000 Å. Images are compared up to this resolution; the class
        averages are not limited by it. By default, 1/12 of the particle diameter.
    diameter : float | None
        Particle diameter, from 1 to 100000 Å. Longest dimension of the particle, or the tube
        diameter of a filament. By default it is estimated from the images.
    ignore_ctf : bool
        Ignore CTF. Skip CTF correction, even if the input has a CTF.
    phase_flipped : bool
        Images are phase-flipped. Treat the images as phase-flipped although the input does not
        record it.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    ClusteringResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def assign(
    images: ParticlesLike,
    out: PathLike,
    *,
    examples: ParticlesLike | None = None,
    picked: int | Iterable[int] | str = (),
    neighbours: int = 3,
    components: int = 15,
    eigenimages: int | Iterable[int] | str = (),
    leave_out: int | Iterable[int] | str = (),
    metric: Literal["modulation", "euclidean", "chi-square"] = "modulation",
    mask: MapLike | None = None,
    max_resolution: float | None = None,
    diameter: float | None = None,
    ignore_ctf: bool = False,
    phase_flipped: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> ClusteringResult:
    """Assign unlabelled images to selected classes by Extended Nearest Neighbour.

    Parameters
    ----------
    images : ParticlesLike
        Aligned particles, volumes, or the output directory of an msa or spectra run. May be a
        ParticleDataset or a job's result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    examples : ParticlesLike | None
        Examples. A table or an output directory with class labels for some of the images. By
        default, the input's own labels. May be a ParticleDataset or a job's result.
    picked : int | Iterable[int] | str
        Training classes, from 1 to 100000. Numbers of the classes whose images are the labelled
        examples. By default, all.
    neighbours : int
        Number of neighbours, from 1 to 100. Number of nearest neighbours per image. Default: 3.
    components : int
        Number of components, from 1 to 500. Number of eigenimages to compute if the input has no
        coordinates. Default: 15.
    eigenimages : int | Iterable[int] | str
        Eigenimages to use, from 1 to 500. Eigenimage numbers, or harmonic orders for rotational
        spectra. By default, all.
    leave_out : int | Iterable[int] | str
        Eigenimages to exclude, from 1 to 500. Numbers of the eigenimages whose coordinates are
        ignored.
    metric : Literal["modulation", "euclidean", "chi-square"]
        Metric. modulation down-weights images and pixels of high power. chi-square treats the pixel
        values as counts. Default: modulation.
    mask : MapLike | None
        Mask. Only pixels where the mask is 1 are analysed. By default, a circle of the particle
        diameter. May be a 2D or 3D array on the particles' grid, or a VoxelMap with its own voxel
        size and origin.
    max_resolution : float | None
        Resolution limit, from 0.1 to 1000 Å. Images are compared up to this resolution; the class
        averages are not limited by it. By default, 1/12 of the particle diameter.
    diameter : float | None
        Particle diameter, from 1 to 100000 Å. Longest dimension of the particle, or the tube
        diameter of a filament. By default it is estimated from the images.
    ignore_ctf : bool
        Ignore CTF. Skip CTF correction, even if the input has a CTF.
    phase_flipped : bool
        Images are phase-flipped. Treat the images as phase-flipped although the input does not
        record it.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    ClusteringResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def fit_residues(
    density: PathLike | VoxelMap,
    out: PathLike,
    *,
    model: PathLike | None = None,
    sequence: str | None = None,
    sphere: Sequence[float] | None = None,
    hits: int = 10,
    search: Literal["pruned", "exhaustive"] = "pruned",
    training_map: PathLike | VoxelMap | None = None,
    training_model: PathLike | None = None,
    columns: str | None = None,
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> ResidueFitResult:
    """Build a model's missing atoms into a map, or search a map for a residue or a peptide.

    Parameters
    ----------
    density : PathLike | VoxelMap
        The map: an MRC, CCP4 or MTZ file. May be a VoxelMap.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    model : PathLike | None
        Atomic model. A PDB or mmCIF file. Every residue with missing atoms is built; its C-alpha
        suffices.
    sequence : str | None
        Sequence. Up to 12 one-letter codes to search for, instead of a model.
    sphere : Sequence[float] | None
        Search sphere, as (x, y, z, radius), from -100000 to 100000 Å. The region that contains the
        C-alpha of the largest residue in the sequence. By default, the whole map is searched.
    hits : int
        Maximum hits, from 1 to 100. Maximum number of matches that a search reports. Default: 10.
    search : Literal["pruned", "exhaustive"]
        Search algorithm. exhaustive is the published dynamic programming on a full grid. It is
        slower and less accurate, and is limited to one residue in a sphere of radius up to 3 Å.
        Default: pruned.
    training_map : PathLike | VoxelMap | None
        Training map. Atoms are scored with templates learned from this map and its model, instead
        of the density value. May be a VoxelMap.
    training_model : PathLike | None
        Training model. The solved atomic model of the training map.
    columns : str | None
        MTZ columns. Amplitude and phase labels, such as FWT,PHWT. By default, those of a 2mFo-DFc
        map.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    ResidueFitResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def predict(
    particles: ParticlesLike,
    out: PathLike,
    *,
    run: PathLike | None = None,
    ignore_ctf: bool = False,
    phase_flipped: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> PredictionResult:
    """Assign new particles to the classes of a finished run.

    Parameters
    ----------
    particles : ParticlesLike
        Particles: a STAR, .xmd, .sel or .cs file, an image stack, or a run's output directory. May
        be a ParticleDataset or a job's result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    run : PathLike | None
        Classification run. The output directory of a finished 2D or 3D classification. Required.
        May be a job's result.
    ignore_ctf : bool
        Ignore CTF. Skip CTF correction, even if the input has a CTF.
    phase_flipped : bool
        Images are phase-flipped. Treat the images as phase-flipped although the input does not
        record it.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    PredictionResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def compare(
    runs: Iterable[ParticlesLike],
    out: PathLike,
    *,
    seed: int = 0,
    threads: int | None = None,
    memory: float | None = None,
) -> LabelResult:
    """Measure the overlap of classifications, and find their consensus classes.

    Parameters
    ----------
    runs : Iterable[ParticlesLike]
        Two or more classifications, each an output directory or a table with rlnClassNumber. Each
        may be a ParticleDataset or a job's result.
    out : PathLike
        The output directory. An unfinished run in it is resumed.
    seed : int
        Random seed, from 0 to 2147483647. The same seed gives the same result with any number of
        threads. Default: 0.
    threads : int | None
        Threads, from 1 to 1024. Number of threads per process. By default, the CPUs that the
        machine, cgroups and Slurm allow are divided among the processes.
    memory : float | None
        Memory limit, from 0.01 GB. Maximum memory per process. The job uses fewer threads to stay
        within it, and is rejected at the start if it cannot. By default, the memory that the
        machine, cgroups and Slurm allow is divided among the processes.

    Returns
    -------
    LabelResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def select(
    particles: ParticlesLike,
    out: PathLike,
    *,
    min_probability: float = 0.0,
    exclude_junk: bool = False,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
) -> JobResult:
    """Write the particles of some classes, or those with a high class probability.

    Parameters
    ----------
    particles : ParticlesLike
        Classified particles, or a run's directory. May be a ParticleDataset or a job's result.
    out : PathLike
        The output file: .star, .xmd or .cs, or .mrcs for the images.
    min_probability : float
        Minimum class probability, from 0 to 1. Keep only the particles whose class probability is
        at least this value. Default: 0.0.
    exclude_junk : bool
        Exclude junk. Leave out the outliers, and the classes that the run marked as junk.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.

    Returns
    -------
    JobResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """

def convert(
    source: PathLike | ParticleDataset | VoxelMap,
    out: PathLike,
    *,
    pixel_size: float | None = None,
    from_class: int | Iterable[int] | str = (),
) -> JobResult:
    """Convert particles to .star, .xmd or .cs, their images to .mrcs, or a map to .mrc.

    Parameters
    ----------
    source : PathLike | ParticleDataset | VoxelMap
        Particles or a map, in any supported format. May be a ParticleDataset, a VoxelMap or a job's
        result.
    out : PathLike
        The output file, whose suffix determines the format.
    pixel_size : float | None
        Pixel size, from 0.01 to 1000 Å. Overrides the pixel size of the input. Shifts keep their
        values in pixels.
    from_class : int | Iterable[int] | str
        Input classes, from 1. Use only the particles that a previous run assigned to these classes,
        such as 1 3-5.

    Returns
    -------
    JobResult
        The report as a dictionary, with the outputs as attributes.

    Raises
    ------
    InputError
        If an input or an option is invalid.
    """
