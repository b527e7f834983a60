"""Inspection of a protocol's form."""


def get_tabs(run):
    """Return the fields of each tab of a form that the plugin defines, by label and name."""
    tabs = {
        section.getLabel(): {
            name: field for name, field in section.iterParams() if field.condition.get() != "False"
        }
        for section in run.getDefinition().iterSections()
    }
    return {label: tabs[label] for label in tabs if label not in ("General", "Parallelization")}
