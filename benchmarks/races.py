"""Compare with RELION on the yardstick's four cases: python benchmarks/races.py"""

from pathlib import Path
from tempfile import TemporaryDirectory

from harness import print_header, print_row, run_classification, run_yardstick

OPTIONS_3D = "--reference reference.mrc --classes 2"
RACES = {
    "ribosome": (["cases.py", "ribosome", "--count=2000"], OPTIONS_3D),
    "spiked": (["experimental.py", "spiked"], f"{OPTIONS_3D} --symmetry D2"),
    "betagal": (["experimental.py", "betagal"], "--classes 20"),
    "rings": (["cases.py", "rings"], "--classes 2"),
}
SCORES = ("purity", "confidence", "angular_error", "view_spread", "cpu_seconds")


def measure_peak_megabytes(case: list, job: str) -> float:
    with TemporaryDirectory() as directory:
        run_yardstick(*case, directory)
        return run_classification(Path(directory), job).cost["megabytes"]


if __name__ == "__main__":
    print_header("race", *SCORES, "times faster", "MB")
    for name, (case, job) in RACES.items():
        runs = [run_yardstick("race.py", name, "--seed", seed) for seed in range(3)]
        scores = [", ".join(str(run["ours"].get(key, "")) for run in runs) for key in SCORES]
        ratios = ", ".join(f"{run['times_faster']:.0f}" for run in runs)
        print_row(name, *scores, ratios, round(measure_peak_megabytes(case, job)))
