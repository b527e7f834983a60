"""Tests of the forms' tabs, the menu and the viewers' registration, which need no display."""

from pathlib import Path

import pwem
from pyworkflow.viewer import DESKTOP_TKINTER

from scipion_mlf import protocols
from scipion_mlf.protocols import ProtMlfAbInitio, ProtMlfClassify3D

from .forms import get_tabs
from .project import ProjectTest


class TestMlfForms(ProjectTest):
    def test_3d_form_has_the_tabs_of_relion(self):
        tabs = get_tabs(self.newProtocol(ProtMlfClassify3D))
        self.assertEqual(
            list(tabs),
            ["Input", "Reference", "Masks", "CTF", "Optimisation", "Sampling", "Helix", "Compute"],
        )
        self.assertEqual(list(tabs["Helix"])[1:], ["helixSearch", "helicalTable"])
        self.assertIn("memory", tabs["Compute"])
        self.assertLessEqual(max(map(len, tabs.values())), 9)

    def test_every_condition_refers_to_an_earlier_field(self):
        for name in protocols.__all__:
            run = self.newProtocol(getattr(protocols, name))
            for field_name, _ in run.getDefinition().iterParams():
                self.assertIn(run.evalParamCondition(field_name), (True, False))

    def test_every_protocol_has_a_viewer_of_this_plugin(self):
        for name in protocols.__all__:
            run = self.newProtocol(getattr(protocols, name))
            viewers = pwem.Domain.findViewers(run, DESKTOP_TKINTER)
            self.assertTrue(viewers and viewers[0].__module__.startswith("scipion_mlf"), name)

    def test_ab_initio_is_listed_under_initial_volume(self):
        menu = (Path(protocols.__file__).parents[1] / "protocols.conf").read_text()
        self.assertRegex(menu, r'"Initial volume"[^]]*"ProtMlfAbInitio"')
        options = self.newProtocol(ProtMlfAbInitio, symmetry="D2").getOptions(threads=None)
        self.assertTrue(options.is_ab_initio())
        self.assertEqual((options.job, options.to_argv()), ("classify3d", ["--symmetry", "D2"]))
