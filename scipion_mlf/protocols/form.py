"""Conversion between a job's options and the fields of a protocol form."""

from __future__ import annotations

import re
from dataclasses import replace
from itertools import repeat
from pathlib import Path
from typing import Any, Collection, Mapping, Sequence

from pyworkflow.protocol import LEVEL_ADVANCED, LEVEL_NORMAL, Form, Protocol, params

from ..options import Option
from ..options.declaration import Tab

_PARAM_CLASSES = {
    bool: params.BooleanParam,
    int: params.IntParam,
    float: params.FloatParam,
    str: params.StringParam,
    Path: params.StringParam,
}


def get_field_name(option: Option) -> str:
    """Return the option's name in camel case: lowPass for low_pass."""
    return re.sub("_(.)", lambda match: match[1].upper(), option.name)


def is_pointer_option(option: Option) -> bool:
    """Return whether `option` is an input file, as opposed to a value or a scratch directory."""
    return option.value_type is Path and option.affects_result


def add_tabs(
    form: Form,
    options: Sequence[Option],
    pointer_classes: Mapping[str, str],
    important_pointers: Collection[str] = (),
) -> None:
    """Add the fields of `options` to the form's current tab, Input, and to further tabs.

    `pointer_classes` has the Scipion types that each file option accepts, by option name.
    """
    method_choices = {option.name: option.choices for option in options}.get("method", ())
    for tab, tab_options in _group_by_tab(options).items():
        if tab is not Tab.INPUT:
            form.addSection(label=tab.value)
        for option in tab_options:
            if not is_pointer_option(option):
                add_field(form, option, method_choices)
                continue
            form.addParam(
                get_field_name(option),
                params.PointerParam,
                pointerClass=pointer_classes[option.name],
                allowsNull=True,
                important=option.name in important_pointers and not option.expert,
                **get_field_settings(option, method_choices),
            )


def _group_by_tab(options: Sequence[Option]) -> dict[Tab, list[Option]]:
    """Return the options of Input and of each other tab that has any, in the order of `Tab`.

    A tab that the normal expert level would leave empty shows its fields at that level.
    """
    groups = {}
    for tab in Tab:
        group = [option for option in options if _get_tab(option) is tab]
        if tab is not Tab.INPUT and all(option.expert for option in group):
            group = [replace(option, expert=False) for option in group]
        if group or tab is Tab.INPUT:
            groups[tab] = group
    return groups


def _get_tab(option: Option) -> Tab:
    if option.name == "method":  # Scipion's conditions may refer only to earlier fields.
        return Tab.INPUT
    return option.tab or (Tab.INPUT if option.affects_result else Tab.COMPUTE)


def get_field_settings(option: Option, method_choices: Sequence[str] = ()) -> dict[str, Any]:
    """Return the keywords of `Form.addParam` that all types of field share.

    `method_choices` are those of the form's `method` field, which controls the field's visibility.
    """
    conditions = (f"method == {method_choices.index(method)}" for method in option.methods)
    return {
        "condition": " or ".join(conditions) or None,
        "label": option.label + (f" ({option.unit})" if option.unit else ""),
        "help": option.help
        + (f"\nRange: {option.limits_description} {option.unit}" if option.limits else ""),
        "expertLevel": LEVEL_ADVANCED if option.expert else LEVEL_NORMAL,
    }


def add_field(form: Form, option: Option, method_choices: Sequence[str] = ()) -> None:
    """Add the field for `option`, or a line with one field per component."""
    name = get_field_name(option)
    settings = get_field_settings(option, method_choices)
    param_class = _PARAM_CLASSES[option.value_type]
    allows_null = option.default is None
    if option.component_names:
        line = form.addLine(settings.pop("label"), **settings)
        for component, default in zip(option.component_names, option.default or repeat(None)):
            line.addParam(
                name + component,
                param_class,
                default=default,
                label=component,
                allowsNull=allows_null,
            )
    elif option.arity == "many" or option.none_alias:
        form.addParam(name, params.StringParam, default=option.none_alias, **settings)
    elif option.choices:
        default = option.choices.index(option.default)
        form.addParam(name, params.EnumParam, choices=option.choices, default=default, **settings)
    else:
        form.addParam(name, param_class, default=option.default, allowsNull=allows_null, **settings)


def get_field_value(protocol: Protocol, option: Option) -> Any:
    """Return the form's value for `option`, or the default if its field is hidden or empty."""
    name = get_field_name(option)
    if option.methods and not option.applies_to(protocol.getEnumText("method")):
        return option.default
    if option.component_names:
        values = tuple(
            getattr(protocol, name + component).get() for component in option.component_names
        )
        return option.default if set(values) == {None} else values
    value = protocol.getEnumText(name) if option.choices else getattr(protocol, name).get()
    if value is None and option.arity == "many" and option.value_type is not Path:
        return option.default
    if isinstance(value, str) and value.strip().lower() in ("", option.none_alias):
        return option.default
    return int(value) if option.none_alias and value and value.strip().isdecimal() else value


def replace_flags_with_labels(message: str, options: list[Option]) -> str:
    """Return a job's error `message` with each command-line flag replaced by its field's label."""
    labels = {option.flag: f'"{option.label}"' for option in options}
    message = re.sub(r" \(--[\w-]+\)", "", message)
    return re.sub(r"--[\w-]+", lambda match: labels.get(match[0], match[0]), message)
