"""The viewer of the protocols whose result is a set of particles, without a report."""

from __future__ import annotations

from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, Callable, ClassVar

from ..errors import InputError
from ..protocols import ProtMlfConvert, ProtMlfPredict, ProtMlfSimulate
from .panels import FormViewer

_MAX_SAMPLE_SIZE = 5000
_DEFOCUS_BIN_COUNT = 40


class MlfParticlesViewer(FormViewer):
    """The images, defocus and classes of imported, simulated or predicted particles."""

    _label = "particle viewer"
    _targets: ClassVar = [ProtMlfConvert, ProtMlfSimulate, ProtMlfPredict]

    def _get_actions(self) -> dict[str, Callable[[], Any]]:
        actions: dict[str, Callable[[], Any]] = {
            "Particles": partial(self._show_particles, "outputParticles"),
            "Defocus": self._plot_defocus,
        }
        if isinstance(self.protocol, ProtMlfPredict):
            actions["Good particles"] = partial(self._show_particles, "outputGoodParticles")
            actions["Class distribution"] = self._plot_class_sizes
        if isinstance(self.protocol, ProtMlfSimulate):
            actions["Reference slices"] = self._plot_reference
        return actions

    def _get_output(self, name: str) -> Any:
        if not self.protocol.hasAttribute(name):
            raise InputError(f"The run has no {name} yet.")
        return getattr(self.protocol, name)

    def _show_particles(self, output_name: str) -> None:
        from .galleries import ParticleWindow
        from .pages import create_set_pages

        pages = create_set_pages(self._get_output(output_name))
        ParticleWindow(self.getTkRoot(), self._format_title(output_name), pages)

    def _plot_defocus(self) -> Any:
        """Plot the histogram of a sample, scaled to the whole set."""
        import numpy as np

        from ..report.charts import Axis, Chart, Series
        from ..report.figures import draw_charts
        from .pages import list_enabled_ids, open_set_table

        particles = self._get_output("outputParticles")
        if not particles.hasCTF():
            raise InputError("The particles have no CTF parameters.")
        ids = list_enabled_ids(particles)
        with open_set_table(particles, ids[:: -(-len(ids) // _MAX_SAMPLE_SIZE)]) as table:
            defocus = table.read_ctf().defocus / 1e4
        counts, edges = np.histogram(defocus, _DEFOCUS_BIN_COUNT)
        bars = Series((edges[1:] + edges[:-1]) / 2, counts * len(ids) / len(defocus), "bars")
        return draw_charts([Chart("Particles", [bars], Axis("Defocus (µm)"))])

    def _plot_class_sizes(self) -> Any:
        from ..report.charts import Chart, Series, create_integer_axis
        from ..report.figures import draw_charts
        from ..sets.attributes import read_attributes

        attributes = read_attributes(self._get_output("outputParticles"), ["_classId"], "1")
        counts = Counter(attributes["_classId"])
        numbers = range(1, max(counts) + 1)
        bars = Series(numbers, [counts[number] for number in numbers], "bars")
        x_axis = create_integer_axis("Class", 1, len(numbers))
        return draw_charts([Chart("Particles", [bars], x_axis)])

    def _plot_reference(self) -> Any:
        from ..io.images import read_map
        from ..report.figures import plot_map_sections

        volume, pixel_size = read_map(Path(self._get_output("outputVolume").getFileName()))
        return plot_map_sections(volume, pixel_size=pixel_size)
