import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
# Scipion pins numpy, scipy, matplotlib and Pillow to releases that end at Python 3.12.
WITH_SCIPION = "python_version < '3.13'"
VERSION = re.search(r'__version__ = "(.+)"', (HERE / "scipion_mlf/version.py").read_text())[1]

setup(
    name="scipion-mlf",
    version=VERSION,
    description="Sort cryo-EM particles into their structural states, in Scipion or by command",
    long_description=(HERE / "README.rst").read_text(encoding="utf-8"),
    long_description_content_type="text/x-rst",
    license="GPL-3.0-or-later",
    keywords="scipion cryo-em classification maximum-likelihood scipion-3.0",
    python_requires=">=3.8",
    packages=find_packages(include=["scipion_mlf*"]),
    package_data={
        "scipion_mlf": [
            "protocols.conf",
            "logo.png",
            "manual/*.md",
            "manual/pictures/*",
            "templates/*.json.template",
            "py.typed",
            "api/*.pyi",
            "tests/released/*",
        ],
        "scipion_mlf.report": ["templates/*", "scripts/*.js"],
    },
    install_requires=[
        f"scipion-em>=3.11; {WITH_SCIPION}",
        "gemmi>=0.7.4",
        "jinja2>=3.1",
        "matplotlib",
        "mrcfile",
        "numba>=0.58",
        "numpy",
        "pillow",
        "plotly>=7",
        "scikit-learn>=1.1",
        "scipy",
        "threadpoolctl",
        "tqdm",
    ],
    extras_require={
        "test": [
            "cryosparc-tools",
            "cupy-cuda13x; python_version >= '3.13' and sys_platform == 'linux'",
            "hypothesis",
            "numba-cuda[cu13]; python_version >= '3.13' and sys_platform == 'linux'",
            "mpi4py>=4.1",
            "playwright; python_version >= '3.13'",
            "pytest",
            "pytest-xdist",
            f"scipion-app; {WITH_SCIPION}",
            f"scipion-em-relion; {WITH_SCIPION}",
            f"scipion-em-tomo; {WITH_SCIPION}",
            "scipion-em-xmipp; python_version < '3.12'",
        ],
        **{
            f"cuda{version}": [
                # CuPy 14 brings its own CUDA libraries, but needs a newer NumPy than Scipion's.
                f"cupy-cuda{version}x>=13.6; {WITH_SCIPION}",
                f"cupy-cuda{version}x[ctk]>=14; python_version >= '3.13'",
                f"numba-cuda[cu{version}]>=0.30",
            ]
            for version in (12, 13)
        },
        "mpi": ["mpi4py>=4.1"],
        "tomo": [f"scipion-em-tomo; {WITH_SCIPION}"],
        "lint": ["import-linter", "mypy", "ruff"],
    },
    entry_points={
        "console_scripts": ["scipion-mlf = scipion_mlf.cli:main"],
        "pyworkflow.plugin": ["scipion_mlf = scipion_mlf"],
    },
)
