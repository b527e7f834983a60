"""Declaration, parsing and validation of options."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Optional, Union, get_args, get_origin, get_type_hints

from ..errors import InputError

RANGE_COMPONENTS = ("Min", "Max")
_MAX_RANGE_LENGTH = 10_000
_TYPE_DESCRIPTIONS = {
    int: "an integer",
    float: "a number",
    bool: "True or False",
    str: "a string",
    Path: "a path",
}


class Content(Enum):
    """What a path refers to, which determines the objects that Python accepts in its stead."""

    OTHER = auto()
    PARTICLES = auto()
    RUN = auto()
    MAP = auto()  # 3D, resampled to the particles' grid
    AVERAGES = auto()  # 2D images, resampled to the particles' grid
    MASK = auto()  # 2D or 3D as the input is, resampled to the particles' grid
    DENSITY = auto()  # 3D, in a job without particles
    PARTICLES_OR_DENSITY = auto()


class Tab(Enum):
    """The tabs of a Scipion form, in order. The labels follow those of RELION's plugin."""

    INPUT = "Input"
    REFERENCE = "Reference"
    MASKS = "Masks"
    CTF = "CTF"
    OPTIMISATION = "Optimisation"
    SAMPLING = "Sampling"
    HELIX = "Helix"
    MISSING_DATA = "Missing data"
    POSTPROCESSING = "Post-processing"
    OUTPUT = "Output"
    COMPUTE = "Compute"


class JobInput(NamedTuple):
    """A job's positional argument: `name` in Python, and `metavar` on the command line."""

    name: str
    metavar: str
    help: str
    content: Content = Content.PARTICLES
    is_repeated: bool = False


@dataclass(frozen=True)
class Option:
    """One option's metadata.

    Attributes
    ----------
    limits
        Inclusive minimum and maximum of each number.
    pattern
        A regular expression that the value must match, and its description for error messages.
    none_alias
        A string, such as "auto", that is equivalent to the default of None.
    component_names
        The name of each number, if the value is a tuple of fixed length.
    affects_result
        Whether the option is part of a run's identity. If not, it may change on resuming.
    methods
        The values of `--method` that use the option; empty if all do.
    tab
        The tab of the option's field in Scipion. By default it is Compute if the option does not
        affect the result, and otherwise Input.
    name, value_type, arity
        Derived from the dataclass field. `arity` is "one", "parts" (a tuple of fixed length) or
        "many" (a tuple of any length), and `value_type` is the type of one element.
    """

    default: Any
    label: str
    help: str
    unit: str = ""
    limits: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()
    pattern: tuple[str, str] | None = None
    none_alias: str = ""
    component_names: tuple[str, ...] = ()
    expert: bool = False
    affects_result: bool = True
    methods: tuple[str, ...] = ()
    content: Content = Content.OTHER
    tab: Tab | None = None
    name: str = ""
    value_type: type = str
    arity: str = "one"

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def metavar(self) -> str | tuple[str, ...]:
        if self.component_names:
            return tuple(map(str.upper, self.component_names))
        type_name = {Path: "PATH", int: "N", str: "NAME"}.get(self.value_type, "X")
        alternatives = "|".join(filter(None, (type_name, self.none_alias)))
        return "|".join(self.choices) or self.unit or alternatives

    @property
    def limits_description(self) -> str:
        minimum, maximum = self.limits or (-math.inf, math.inf)
        return f"from {minimum}" + ("" if math.isinf(maximum) else f" to {maximum}")

    @property
    def description(self) -> str:
        """The help text, followed by the methods that use the option and its default."""
        text = self.help + (f" Only for {', '.join(self.methods)}." if self.methods else "")
        if self.default is None or self.default is False or self.default == ():
            return text
        return f"{text} Default: {' '.join(self.format_tokens(self.default))}."

    def applies_to(self, method: str | None) -> bool:
        return not self.methods or method in self.methods

    def format_tokens(self, value: Any) -> list[str]:
        """Return the command-line tokens that follow the flag for `value`."""
        return [str(item) for item in ([value] if self.arity == "one" else value)]

    def parse_value(self, value: Any) -> Any:
        """Convert `value`, which may be a string, to the option's type, and validate it."""
        is_alias = self.none_alias and str(value).strip().lower() == self.none_alias
        if (value is None or is_alias) and self.default in (None, ()):
            return self.default
        if self.arity == "one":
            return self._parse_item(value)
        is_scalar = isinstance(value, (str, os.PathLike)) or not isinstance(value, Iterable)
        items = [value] if is_scalar else value
        if self.value_type is int:
            items = self._expand_ranges(" ".join(map(str, items)))
        items = tuple(map(self._parse_item, items))
        if self.component_names and len(items) != len(self.component_names):
            raise self._create_error(
                value, f"a number for each of {', '.join(self.component_names)}"
            )
        if self.component_names == RANGE_COMPONENTS and items[0] > items[1]:
            raise self._create_error(value, "two numbers, the smaller first")
        return items

    def _expand_ranges(self, text: str) -> list[Any]:
        """Return the items of a list such as "1, 3-5 7:9". Both kinds of range are inclusive."""
        items: list[Any] = []
        for token in re.findall(r"[^,\s]+", re.sub(r"\s*[-–:]\s*", "-", text)):
            if match := re.fullmatch(r"(\d+)-(\d+)", token):
                first, last = map(int, match.groups())
                if not 0 <= last - first < _MAX_RANGE_LENGTH:
                    expected = f"an ascending range of at most {_MAX_RANGE_LENGTH} numbers"
                    raise self._create_error(token, expected)
                items += range(first, last + 1)
            else:
                items.append(token)
        return items

    def _parse_item(self, value: Any) -> Any:
        expected = _TYPE_DESCRIPTIONS[self.value_type]
        try:
            item = self.value_type(value.strip() if self.value_type is str else value)
        except (TypeError, ValueError, AttributeError, OverflowError):
            raise self._create_error(value, expected) from None
        if (self.value_type is bool and item != value) or (
            self.value_type is int and item != float(value)
        ):
            raise self._create_error(value, expected)
        if self.limits and not self.limits[0] <= item <= self.limits[1]:
            raise self._create_error(
                value, f"{expected} {self.limits_description} {self.unit}".strip()
            )
        if self.choices and item not in self.choices:
            raise self._create_error(value, " or ".join(self.choices))
        if self.pattern:
            item = item.lower() if self.default.islower() else item.upper()
            if not re.fullmatch(self.pattern[0], item):
                raise self._create_error(value, self.pattern[1])
        return item

    def _create_error(self, value: Any, expected: str) -> InputError:
        shape = getattr(value, "shape", ())  # an array's values would not fit on one line
        actual = f"an array of shape {shape}" if shape else value
        alias = f", or {self.none_alias}" if self.none_alias else ""
        return InputError(f"{self.label} ({self.flag}) is {actual}; give {expected}{alias}")


def declare_option(default: Any, label: str, help: str, **attributes: Any) -> Any:
    """Return a dataclass field whose metadata is the `Option` with these attributes."""
    option = Option(default, label, help, **attributes)
    return field(default=default, metadata={"option": option})


@dataclass
class Options:
    """A job's option values, which are parsed and validated on construction.

    A job's subclass sets `job` to its subcommand, and its docstring is that subcommand's help.
    """

    job: ClassVar[str] = ""
    job_input: ClassVar[Optional[JobInput]] = JobInput(
        "particles",
        "PARTICLES",
        "Particles: a STAR, .xmd, .sel or .cs file, an image stack, or a run's output directory.",
    )
    output_help: ClassVar[str] = "The output directory. An unfinished run in it is resumed."

    def __post_init__(self) -> None:
        options = self.get_declarations()
        for option in options:
            setattr(self, option.name, option.parse_value(getattr(self, option.name)))
        method = getattr(self, "method", None)
        for option in options:
            if not option.applies_to(method) and getattr(self, option.name) != option.default:
                raise InputError(
                    f"{option.flag} has no effect on the method {method}; omit it, or "
                    f"give --method {' or '.join(option.methods)}"
                )

    @classmethod
    def get_declarations(cls) -> list[Option]:
        """Return the job's own options, followed by those that it inherits."""
        type_hints = get_type_hints(cls)
        attribute_names = [name for base in cls.__mro__ for name in vars(base)]
        options = [
            _bind_to_field(item.metadata["option"], item.name, type_hints[item.name])
            for item in sorted(fields(cls), key=lambda item: attribute_names.index(item.name))
        ]
        if any(option.name == "method" for option in options):
            return options
        return [replace(option, methods=()) for option in options]

    @classmethod
    def get_declaration(cls, name: str) -> Option:
        return next(option for option in cls.get_declarations() if option.name == name)

    def to_json(self) -> dict[str, Any]:
        """Return the values as JSON types, keyed by option name."""
        return dict(json.loads(json.dumps(asdict(self), default=str)))

    def to_argv(self) -> list[str]:
        """Return the command-line arguments for the values that differ from their defaults."""
        argv = []
        for option in self.get_declarations():
            value = getattr(self, option.name)
            if value != option.default:
                argv.append(option.flag)
                argv += [] if option.value_type is bool else option.format_tokens(value)
        return argv


def get_particle_table_path(path: Path) -> Path:
    """Return the particle table in the output directory `path`, or `path` if it is a file."""
    return path / "particles.star" if path.is_dir() else path


def _bind_to_field(option: Option, name: str, type_hint: Any) -> Option:
    """Return `option` with the name, value type and arity of its dataclass field."""
    type_arguments = get_args(type_hint)
    if get_origin(type_hint) is Union:
        return _bind_to_field(option, name, type_arguments[0])
    if get_origin(type_hint) is tuple:
        arity = "many" if type_arguments[1] is ... else "parts"
        return replace(option, name=name, value_type=type_arguments[0], arity=arity)
    return replace(option, name=name, value_type=type_hint)
