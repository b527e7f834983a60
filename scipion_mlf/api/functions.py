"""One function per job. Type checkers and editors read functions.pyi, which `stub` generates."""

from __future__ import annotations

from pathlib import Path

# The names that only annotations use must be globals here, for `typing.get_type_hints`.
from typing import Any, Callable, Iterable, Literal, Sequence  # noqa: F401

from ..options import JOBS
from .data import MapLike, ParticleDataset, ParticlesLike, PathLike, VoxelMap  # noqa: F401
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
from .runner import run_job_on_data
from .signatures import create_signature, format_docstring


def _create_function(job_name: str, result_class: type[JobResult]) -> Callable[..., JobResult]:
    function_name = job_name.replace("-", "_")
    signature = create_signature(JOBS[job_name], result_class)

    def call_job(*args: Any, **kwargs: Any) -> JobResult:
        try:
            arguments = dict(signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise TypeError(f"{function_name}() {error}") from None
        output_path = Path(arguments.pop("out", signature.parameters["out"].default))
        return result_class(run_job_on_data(job_name, arguments, output_path), output_path)

    call_job.__name__ = call_job.__qualname__ = function_name
    call_job.__doc__ = format_docstring(JOBS[job_name], result_class)
    call_job.__signature__ = signature
    annotations = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    call_job.__annotations__ = {**annotations, "return": signature.return_annotation}
    return call_job


align2d = _create_function("align2d", ClassificationResult)
assign = _create_function("assign", ClusteringResult)
cl2d = _create_function("cl2d", ClassificationResult)
classify2d = _create_function("classify2d", ClassificationResult)
classify3d = _create_function("classify3d", ClassificationResult)
classify_subtomograms = _create_function("classify-subtomograms", ClassificationResult)
cluster = _create_function("cluster", ClusteringResult)
compare = _create_function("compare", LabelResult)
conical_tilt = _create_function("conical-tilt", ConicalTiltResult)
convert = _create_function("convert", JobResult)
covariance = _create_function("covariance", CovarianceResult)
demo = _create_function("demo", ClassificationResult)
fit_residues = _create_function("fit-residues", ResidueFitResult)
msa = _create_function("msa", MsaResult)
occupancy = _create_function("occupancy", OccupancyResult)
postprocess = _create_function("postprocess", PostprocessResult)
predict = _create_function("predict", PredictionResult)
reconstruct = _create_function("reconstruct", ReconstructionResult)
refine = _create_function("refine", RefinementResult)
select = _create_function("select", JobResult)
som = _create_function("som", ClusteringResult)
spectra = _create_function("spectra", ClusteringResult)
variance = _create_function("variance", VarianceResult)
