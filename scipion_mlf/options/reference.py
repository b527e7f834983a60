"""Generator of docs/options.md: python -m scipion_mlf.options.reference"""

from . import JOBS
from .declaration import Option

_INTRODUCTION = """# Options

Each option is a flag, a keyword of the [Python function](api.md) (`--low-pass` is `low_pass`) and
a field of the Scipion form. Options marked † may change when a run is resumed.
`python -m scipion_mlf.options.reference` prints this page.
"""
_TABLE_HEADER = "| Flag | Value | Meaning |\n|---|---|---|\n"


def format_options_page() -> str:
    sections = [_INTRODUCTION]
    for job_name, options_class in JOBS.items():
        rows = "".join(map(_format_row, options_class.get_declarations()))
        sections.append(f"## {job_name}\n\n{options_class.__doc__}\n\n{_TABLE_HEADER}{rows}")
    return "\n".join(sections)


def _format_row(option: Option) -> str:
    accepted = ", ".join(option.choices) or option.unit
    if option.limits:
        accepted = f"{option.limits_description} {option.unit}".strip()
    marker = "" if option.affects_result else " †"
    return f"| `{option.flag}`{marker} | {accepted} | {option.label}. {option.description} |\n"


if __name__ == "__main__":
    print(format_options_page(), end="")
