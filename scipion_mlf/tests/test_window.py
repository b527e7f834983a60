"""Tests of every form, wizard and viewer panel, in Scipion's project window under Xvfb.

If MLF_SCREENSHOTS names a directory, a screenshot of each window is saved in it.
"""

import os
import re
import shutil
import subprocess
import tkinter as tk
from pathlib import Path
from tkinter import ttk
from unittest import skipUnless

import numpy as np
import pwem
from PIL import ImageGrab, ImageTk
from pwem.protocols import ProtImportMask, ProtImportPdb, ProtImportVolumes
from pyworkflow.gui.dialog import RESULT_YES, Dialog
from pyworkflow.gui.project import ProjectWindow
from pyworkflow.gui.project.viewprotocols import FormWindow  # avoids a circular import
from pyworkflow.protocol import LEVEL_ADVANCED, LEVEL_NORMAL
from pyworkflow.utils import parseHyperText
from pyworkflow.viewer import DESKTOP_TKINTER

from scipion_mlf import protocols
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.models import ModelFile
from scipion_mlf.protocols import (
    ProtMlfAlign2D,
    ProtMlfAssign,
    ProtMlfClassify2D,
    ProtMlfClassify3D,
    ProtMlfCluster,
    ProtMlfConvert,
    ProtMlfCovariance,
    ProtMlfFitResidues,
    ProtMlfMsa,
    ProtMlfOccupancy,
    ProtMlfPredict,
    ProtMlfReconstruct,
    ProtMlfSimulate,
    ProtMlfSom,
    ProtMlfSpectra,
    ProtMlfVariance,
)
from scipion_mlf.protocols.ab_initio import ProtMlfAbInitio
from scipion_mlf.viewers import MlfVolumeViewer
from scipion_mlf.viewers.galleries import ParticleWindow
from scipion_mlf.viewers.windows import FigureWindow, ScrolledWindow

from .forms import get_tabs
from .peptides import (
    VOXEL_SIZE,
    compute_residue_errors,
    read_map_origin,
    write_peptide,
    write_stripped_model,
)
from .project import ProjectTest, get_class_ids, set_pointer, update_run, wait_until
from .synthetic import (
    BOX_SIZE_ANGSTROM,
    DIAMETER,
    compute_correlation,
    draw_top_views,
    simulate_dataset,
    simulate_occupancy,
    symmetrize_phantom,
)

LIGAND_POSITION = np.array([0, 0, 0.3])  # as a fraction of the box size


def find_widgets(parent, widget_class):
    for child in parent.winfo_children():
        if isinstance(child, widget_class):
            yield child
        yield from find_widgets(child, widget_class)


def read_tile(window, index=0):
    """Return the displayed pixels of a tile of a gallery."""
    return np.array(ImageTk.getimage(window.tiles[index][1].photo).convert("L"))


@skipUnless(shutil.which("Xvfb"), "needs Xvfb")
class TestMlfWindow(ProjectTest):
    """The main data set is a C3 complex: 50 % apo, 40 % with an axial ligand, 10 % pure noise."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        rng = np.random.default_rng(0)
        apo = symmetrize_phantom(
            GaussianPhantom.create_random_cluster(rng, np.array([0.17, 0, -0.05]), 0.17, 30), "C3"
        )
        states = [
            apo,
            apo
            + symmetrize_phantom(
                GaussianPhantom.create_random_cluster(rng, LIGAND_POSITION, 0.04, 4), "C3"
            ),
            GaussianPhantom(np.empty((0, 3)), 0),
        ]
        cls.dataset = simulate_dataset(
            cls.data_directory, rng, states, 1000, shares=[0.5, 0.4, 0.1]
        )
        cls.particle_import = cls.importParticles(cls.dataset, with_poses=True)
        cls.volume_import = cls.importVolume(cls.dataset.reference, cls.dataset.pixel_size)
        cls.classify3d_run = cls.launchProtocol(cls.create_classify3d(symmetry="C3"))
        cls.classify2d_run, cls.variance_run, cls.reconstruct_run = (
            cls.launchProtocol(cls.createRun(protocol_class, cls.particle_import, classes=6))
            for protocol_class in (ProtMlfClassify2D, ProtMlfVariance, ProtMlfReconstruct)
        )
        cls.covariance_run = cls.launchProtocol(
            cls.createRun(ProtMlfCovariance, cls.particle_import, components=2)
        )
        states = [
            symmetrize_phantom(GaussianPhantom(np.array([[0.25, 0, 0]]), 0.04), f"C{n}")
            for n in (6, 7)
        ]
        cls.ring_dataset = simulate_dataset(
            cls.data_directory / "rings", rng, states, 300, rotations=draw_top_views(rng, 300)
        )
        cls.classical_runs = cls.run_classical_workflow(cls.importParticles(cls.ring_dataset))
        cls.occupancy_runs = cls.run_occupancy_jobs(rng)
        cls.fit_run = cls.run_residue_fit(rng)
        # Tk aborts the process if the X server exits first; -terminate waits for the last client.
        argv = ["Xvfb", "-terminate", "-displayfd", "1", "-screen", "0", "1400x1100x24"]
        server = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        os.environ["DISPLAY"] = f":{int(server.stdout.readline())}"
        tk.Tk().destroy()  # Tk keeps this connection open until the process exits.
        cls.window = ProjectWindow(cls.proj.path)
        cls.callback_errors = []
        tk_root = cls.window.root._root()
        tk_root.report_callback_exception = lambda _, error, __: cls.callback_errors.append(error)
        cls.window.root.geometry("1300x800")
        cls.window.root.deiconify()
        cls.window.root.update()

    def tearDown(self):
        for window in list(find_widgets(self.window.root, tk.Toplevel))[::-1]:
            window.destroy()
        exceptions = self.callback_errors.copy()
        self.callback_errors.clear()
        self.assertEqual(exceptions, [])

    @classmethod
    def create_classify3d(cls, **values):
        run = cls.createRun(ProtMlfClassify3D, cls.particle_import, **values)
        set_pointer(run.reference, cls.volume_import, "outputVolume")
        return run

    @classmethod
    def run_classical_workflow(cls, particle_import):
        runs = {"import": particle_import}
        for name, protocol_class, source, output, values in (
            ("align", ProtMlfAlign2D, "import", "Particles", {}),
            ("msa", ProtMlfMsa, "align", "Particles", {"components": 12}),
            ("cluster", ProtMlfCluster, "msa", "Coordinates", {"classes": 2, "leaveOut": "5, 6"}),
            ("spectra", ProtMlfSpectra, "import", "Particles", {}),
            ("som", ProtMlfSom, "spectra", "Coordinates", {"grid": "4x2"}),
            ("assign", ProtMlfAssign, "msa", "Coordinates", {"picked": "1 8"}),
        ):
            run = cls.createRun(protocol_class, runs[source], f"output{output}", **values)
            if name == "assign":
                set_pointer(run.examples, runs["som"], "outputClasses")
            runs[name] = cls.launchProtocol(run)
        return runs

    @classmethod
    def run_occupancy_jobs(cls, rng):
        cls.is_occupied = rng.random((300, 4)) < 0.3
        dataset = simulate_occupancy(cls.data_directory / "sites", rng, cls.is_occupied, size=10)
        mask = cls.newProtocol(
            ProtImportMask, maskPath=str(dataset.mask), samplingRate=dataset.pixel_size
        )
        particle_import, mask = (
            cls.importParticles(dataset, with_poses=True),
            cls.launchProtocol(mask),
        )
        runs = [
            cls.createRun(ProtMlfOccupancy, particle_import, symmetry="D2"),
            cls.createRun(
                ProtMlfClassify3D, particle_import, symmetry="D2", keepPoses=True, expand=True
            ),
        ]
        for run in runs:
            set_pointer(run.focus, mask, "outputMask")
        return list(map(cls.launchProtocol, runs))

    @classmethod
    def run_residue_fit(cls, rng):
        cls.peptide = write_peptide(cls.data_directory, rng, "AWKFL", invisible=2)
        write_stripped_model(
            cls.data_directory / "fitted.pdb",
            cls.data_directory / "start.pdb",
            ("N", "CA", "C", "O"),
            rng,
        )
        # The form negates the origin.
        origin = dict(zip("xyz", -read_map_origin(cls.data_directory / "map.mrc")))
        parameters = {
            "filesPath": str(cls.data_directory / "map.mrc"),
            "samplingRate": VOXEL_SIZE,
            **origin,
        }
        volume = cls.newProtocol(ProtImportVolumes, setOrigCoord=True, **parameters)
        model = cls.newProtocol(
            ProtImportPdb, inputPdbData=1, pdbFile=str(cls.data_directory / "start.pdb")
        )
        run = cls.newProtocol(ProtMlfFitResidues)
        set_pointer(run.inputVolume, cls.launchProtocol(volume), "outputVolume")
        set_pointer(run.model, cls.launchProtocol(model), "outputPdb")
        return cls.launchProtocol(run)

    def save_screenshot(self, window, name):
        window.lift()
        window.update()
        if directory := os.environ.get("MLF_SCREENSHOTS"):
            x, y = window.winfo_rootx(), window.winfo_rooty()
            box = x, y, x + window.winfo_width(), y + window.winfo_height()
            ImageGrab.grab(box).save(Path(directory, f"{name}.png"))

    def open_form(self, run):
        form = FormWindow("Form", run, lambda *_, **__: None, master=self.window)
        form.root.deiconify()
        form.root.update()
        return form

    def accept_dialogs(self, action, name, edit_dialog=lambda dialog: None):
        """Call `action`, edit and accept each modal dialog that it opens, and return their text."""
        root = self.window.root
        messages = []

        def poll_dialogs():
            for dialog in list(find_widgets(root, Dialog)):
                if dialog.winfo_viewable() and dialog.grab_status():
                    try:
                        messages.append(getattr(dialog, "msg", None) or dialog.preview.message)
                        edit_dialog(dialog)
                        self.save_screenshot(dialog, name)
                    finally:
                        dialog._handleResult(RESULT_YES)
            timers.append(root.after(50, poll_dialogs))

        timers = [root.after(50, poll_dialogs)]
        action()
        root.after_cancel(timers[-1])
        return " ".join(messages)

    def run_wizard(self, run, field, edit_dialog=lambda dialog: None):
        form = self.open_form(run)
        return self.accept_dialogs(
            lambda: form.wizards[field]().show(form), f"wizard_{field}", edit_dialog
        )

    def open_panels(self, run, name):
        """Open each panel of a run's viewer; return its window or its message, by label."""
        project = self.window.project
        run = project.getProtocol(run.getObjId())
        update_run(project, run)
        viewer_class = pwem.Domain.findViewers(run, DESKTOP_TKINTER)[0]
        viewer = viewer_class(project=project, protocol=run, parent=self.window)
        self.window.root.after(100, self.window.root.quit)
        viewer.visualize(run, windows=self.window)
        self.save_screenshot(viewer.getTkRoot(), f"viewer_{name}")
        panels = {}
        for field, label in viewer._get_labels().items():
            if label == "HTML report" or ("ChimeraX" in label and shutil.which("chimerax")):
                continue  # These start external programs.
            existing_windows = set(viewer.getTkRoot().winfo_children())
            panels[label] = self.accept_dialogs(
                lambda f=field: viewer._visualizeParam(f), f"{name}_{label}"
            )
            for window in set(viewer.getTkRoot().winfo_children()) - existing_windows:
                self.save_screenshot(window, f"{name}_{label}")
                panels[label] = window
        return panels

    def test_forms_are_short_and_every_field_has_help(self):
        self.save_screenshot(self.window.root, "project")
        for name in protocols.__all__:
            run = self.newProtocol(getattr(protocols, name))
            form = self.open_form(run)
            self.save_screenshot(form.root, f"form_{name}")
            run.expertLevel.set(LEVEL_ADVANCED)
            form._onExpertLevelChanged()
            sections = get_tabs(run)
            for index, (label, fields) in enumerate(sections.items()):
                self.assertTrue(all(field.help.get() for field in fields.values()))
                visible_count = sum(f.expertLevel == LEVEL_NORMAL for f in fields.values())
                self.assertLessEqual(visible_count, 8, (name, label))
                self.assertTrue(visible_count or label == "Input", (name, label))
                if os.environ.get("MLF_SCREENSHOTS"):
                    next(find_widgets(form.root, ttk.Notebook)).select(index)
                    self.save_screenshot(form.root, f"form_{name}_{label}")
            if hasattr(run, "keepPoses"):  # An unedited form must give the job's defaults.
                self.assertEqual(
                    run.getOptions(keep_poses=True, threads=None).to_argv(), ["--keep-poses"]
                )

    def test_help_links_to_existing_pages_of_the_manual(self):
        for name in protocols.__all__:
            paths = re.findall(r"\[\[(.*?)\]", getattr(protocols, name).getHelpText())
            self.assertTrue(paths and all(map(os.path.isfile, paths)), name)
        form = self.open_form(self.newProtocol(ProtMlfAbInitio))
        self.assertIn("ab_initio.md", self.accept_dialogs(form._showHelp, "help"))

    def test_methods_tab_shows_the_whole_run_name_in_italics(self):
        italics = []
        line = f"> _{self.classify3d_run.getRunName()}_"  # as the project window formats it
        parseHyperText(line, lambda match, tag: italics.append(match[tag]) or "")
        self.assertEqual(italics, ["scipion-mlf - 3D classification"])

    def test_wizard_shows_a_message_while_it_is_busy(self):
        form, visible_texts = self.open_form(self.newProtocol(ProtMlfClassify3D)), []

        def list_visible_texts():
            labels = find_widgets(form.root, tk.Label)
            return " ".join(label["text"] for label in labels if label.winfo_viewable())

        def read_pointer():  # The wizard's first access to its input.
            visible_texts.append(list_visible_texts())

        form.protocol.inputParticles.get = read_pointer
        self.accept_dialogs(lambda: form.wizards["diameter"]().show(form), "wizard_without_input")
        self.assertIn("Analysing a sample", visible_texts[0])
        self.assertNotIn("Analysing a sample", list_visible_texts())

    def test_diameter_wizard_estimates_diameter(self):
        run = self.create_classify3d(diameter=None)
        self.run_wizard(run, "diameter")
        self.assertAlmostEqual(run.diameter.get(), DIAMETER, delta=35)

    def test_low_pass_wizard_filters_reference(self):
        run, roughness = self.create_classify3d(), []

        def move_slider(dialog):
            for value in (20, 70):
                dialog.variables["lowPass"].set(value)
                pixels = dialog.figure.axes[0].images[0].get_array().astype(float)
                roughness.append(np.diff(pixels, 2).std() / pixels.std())

        self.run_wizard(run, "lowPass", move_slider)
        self.assertGreater(roughness[0], 2 * roughness[1])
        self.assertEqual(run.lowPass.get(), 70)

    def test_symmetry_wizard_suggests_point_group(self):
        run = self.create_classify3d()
        self.run_wizard(run, "symmetry")
        self.assertEqual(run.symmetry.get(), "C3")

    def test_focus_wizard_centers_sphere_on_ligand(self):
        run = self.create_classify3d()
        self.run_wizard(run, "focusSphereX")
        *center, radius = run.getOptions().focus_sphere
        self.assertLess(np.linalg.norm(center - BOX_SIZE_ANGSTROM * LIGAND_POSITION), radius / 2)

    def test_defocus_wizard_shows_equal_groups(self):
        run, counts = self.create_classify3d(method=1), []

        def move_slider(dialog):
            dialog.variables["defocusGroups"].set(4)
            counts.extend(sum(bars.datavalues) for bars in dialog.figure.axes[0].containers)

        self.run_wizard(run, "defocusGroups", move_slider)
        self.assertEqual((run.getOptions().defocus_groups, counts), ("4", [250] * 4))

    def test_estimate_wizard_reports_runtime_and_memory(self):
        self.assertRegex(
            self.run_wizard(self.create_classify3d(), "classes"), r"1000 particles .* minutes.* GB"
        )

    def test_wizard_reports_missing_input(self):
        self.assertIn(
            "Select input particles",
            self.run_wizard(self.newProtocol(ProtMlfClassify3D), "diameter"),
        )

    def test_3d_viewer_figures_match_report(self):
        panels = self.open_panels(self.classify3d_run, "3d")
        classes = self.classify3d_run.getReport()["classes"]
        self.assertIn("not found", panels.pop("Maps in ChimeraX", "not found"))
        self.assertTrue(all(isinstance(panel, ScrolledWindow) for panel in panels.values()))
        sizes = panels["Class distribution, probabilities and defocus"].figure.axes[0]
        np.testing.assert_allclose(
            [bar.get_height() for bar in sizes.patches], [100 * entry["share"] for entry in classes]
        )
        views = panels["Angular distribution"].figure.axes[0].images[0].get_array()
        self.assertAlmostEqual(views.sum(), classes[0]["particles"], delta=10)
        # The central slice normal to z would miss the ligand.
        slice_z = panels["Difference maps"].figure.axes[0].images[0].get_array().astype(int)
        red, _, blue = slice_z[16, 16]
        self.assertGreater(abs(red - blue), 100)

    def test_gallery_creates_subset(self):
        panels = self.open_panels(self.classify2d_run, "2d")
        classes = self.classify2d_run.getReport()["classes"]
        for sort_by, key in ("size", "share"), ("quality", "quality"):
            gallery = panels[f"Classes by {sort_by}"]
            values = [
                classes[n - 1][key] for n in gallery.is_selected if not classes[n - 1]["junk"]
            ]
            self.assertEqual(values, sorted(values, reverse=True))
        gallery.is_selected[gallery.get_selected_classes()[0]].set(False)
        selected_count = sum(classes[n - 1]["particles"] for n in gallery.get_selected_classes())
        self.assertIn(f"selected: {selected_count} particles", gallery.total["text"])
        gallery.subset_button.invoke()
        subset = self.window.project.getRuns(refresh=True)[-1]
        wait_until(self.window.project, [subset])
        self.assertEqual(
            {p.getClassId() for p in subset.outputParticles}, set(gallery.get_selected_classes())
        )

    def test_gallery_zooms_and_shows_aligned_members(self):
        gallery = self.open_panels(self.classify2d_run, "2d")["Classes by size"]
        average = read_tile(gallery)
        gallery.contrast.set(0.5)
        self.assertAlmostEqual(read_tile(gallery).std() / average.std(), 0.5, delta=0.02)
        gallery.zoom.set(2)
        self.assertEqual(read_tile(gallery).shape, (256, 256))
        self.save_screenshot(gallery, "gallery_zoomed")
        number = next(iter(gallery.is_selected))
        gallery.member_buttons[number].invoke()
        (members,) = find_widgets(self.window.root, ParticleWindow)
        self.save_screenshot(members, "members")
        mean_member = np.mean([pixels for _, _, pixels in members.tiles], axis=0)
        self.assertGreater(compute_correlation(mean_member, gallery.tiles[0][2]), 0.8)
        rows = []
        while True:
            rows += [int(label["text"].split(":")[0]) for label, _, _ in members.tiles]
            if members.next_button["state"] == "disabled":
                break
            members.next_button.invoke()
        self.assertEqual(sorted(rows), sorted(self.classify2d_run.outputClasses[number].getIdSet()))

    def test_particle_viewer_shows_imported_simulated_and_predicted_sets(self):
        import_run = self.launchProtocol(
            self.newProtocol(ProtMlfConvert, inputFile=str(self.dataset.star))
        )
        panels = self.open_panels(import_run, "import")
        self.assertIn("1 to 48 of 1000 particles", panels["Particles"].status["text"])
        bars = panels["Defocus"].figure.axes[0].patches
        self.assertEqual(sum(bar.get_height() for bar in bars), 1000)
        predict_run = self.newProtocol(ProtMlfPredict, numberOfThreads=2)
        set_pointer(predict_run.inputParticles, import_run, "outputParticles")
        set_pointer(predict_run.inputClasses, self.classify3d_run, "outputClasses")
        panels = self.open_panels(self.launchProtocol(predict_run), "predict")
        sizes = [bar.get_height() for bar in panels["Class distribution"].figure.axes[0].patches]
        self.assertEqual(sizes, np.bincount(get_class_ids(predict_run.outputClasses))[1:].tolist())
        good_count = len(predict_run.outputGoodParticles)
        self.assertIn(f"of {good_count} particles", panels["Good particles"].status["text"])
        panels = self.open_panels(self.launchProtocol(self.newProtocol(ProtMlfSimulate)), "demo")
        self.assertEqual(len(panels["Reference slices"].figure.axes[0].images), 6)

    def test_viewer_shows_unfinished_run(self):
        run = self.create_classify3d(classes=3)
        self.proj.launchProtocol(run)
        wait_until(self.proj, [run], lambda run: run.getReport())
        self.proj.stopProtocol(run)  # The output directory stays as it was during the run.
        panels = self.open_panels(run, "unfinished")
        self.assertIn("has finished", panels["Difference maps"])
        self.assertEqual(panels["Classes by size"].subset_button["state"], "disabled")
        projection = panels["Map slices"].figure.axes[0].images[3].get_array()
        center = len(projection) // 2
        self.assertGreater(projection[center].mean(), 3 * projection[0].mean())
        iterations = panels["Convergence"].figure.axes[1].lines[0].get_xdata()
        self.assertEqual(len(iterations), len(run.getReport()["iterations"]))

    def test_covariance_outputs_match_viewer(self):
        run, panels = self.covariance_run, self.open_panels(self.covariance_run, "covariance")
        self.assertIn("not found", panels.pop("Volume series in ChimeraX", "not found"))
        self.assertTrue(all(isinstance(panel, ScrolledWindow) for panel in panels.values()))
        bars = panels["Eigenvalues and latent coordinates"].figure.axes[0].patches
        values = [volume._mlfEigenvalue.get() for volume in run.outputEigenvolumes]
        np.testing.assert_allclose([bar.get_height() for bar in bars], values)
        self.assertEqual((len(run.outputVolumes), len(run.outputSeries)), (2, 9))
        ids, coordinates = np.transpose(
            [(p.getObjId(), p._mlfCoordinate1.get()) for p in run.outputGoodParticles]
        )
        is_bound = self.dataset.labels[ids.astype(int) - 1] == 1
        self.assertGreater(np.corrcoef(coordinates, is_bound)[0, 1], 0.7)
        self.assertIn("times the level of noise", run.summary()[0])
        self.assertIn("1 exceeded the noise", " ".join(run.methods()))

    def test_occupancy_outputs_and_viewer_match_ground_truth(self):
        (run, expanded), is_occupied = self.occupancy_runs, self.is_occupied
        panels = self.open_panels(run, "occupancy")
        bars = panels["Ligand amplitudes and occupied sites"].figure.axes[2].patches
        counts = np.bincount(is_occupied.sum(axis=1), minlength=5) / 3
        np.testing.assert_allclose([bar.get_height() for bar in bars], counts, atol=4)
        second_site = [particle._mlfSite2.get() > 0.5 for particle in run.outputParticles]
        self.assertGreater(np.mean(second_site == is_occupied[:, 1]), 0.93)
        subparticles = [item._mlfSiteFilled.get() > 0.5 for item in run.outputSubparticles]
        self.assertGreater(np.mean(subparticles == is_occupied.ravel()), 0.93)
        self.assertEqual(run.outputSubparticles.getXDim(), run.getReport()["window"])
        classes = get_class_ids(expanded.outputClasses)
        self.assertGreater(abs(np.corrcoef(classes, is_occupied.ravel())[0, 1]), 0.8)
        self.assertEqual(len(expanded.outputGoodParticles), is_occupied.size)

    def test_eigenimages_wizard_sets_selection(self):
        run = self.createRun(ProtMlfCluster, self.classical_runs["msa"], "outputCoordinates")

        def select_eigenimages(dialog):
            for number, variable in dialog.is_selected.items():
                variable.set(number in (1, 4))

        self.run_wizard(run, "eigenimages", select_eigenimages)
        self.assertEqual(run.getOptions().eigenimages, (1, 4))
        self.assertIn("finished MSA", self.run_wizard(self.newProtocol(ProtMlfSom), "eigenimages"))

    def test_classical_workflow_separates_symmetries_and_shows_panels(self):
        self.assertRegex(self.classical_runs["spectra"].summary()[0], "6-fold.*7-fold")
        for name in ("cluster", "som", "assign"):
            classes = get_class_ids(self.classical_runs[name].outputClasses)
            self.assertGreater(self.ring_dataset.compute_purity(classes), 0.95)
            self.assertIn("300 images are in", " ".join(self.classical_runs[name].methods()))
        for name, expected_labels in (
            ("msa", {"Eigenimages", "Coordinates"}),
            ("cluster", {"Class averages", "Coordinates", "Dendrogram", "Select classes"}),
            ("som", {"Class averages", "Rotational spectra", "Coordinates", "Select classes"}),
        ):
            panels = self.open_panels(self.classical_runs[name], name)
            labels = {label for label, panel in panels.items() if not isinstance(panel, str)}
            self.assertEqual(labels, expected_labels)

    def test_fitted_residues_are_scored_and_drawn(self):
        fitted = ModelFile(Path(self.fit_run.outputModel.getFileName())).protein
        self.assertLess(np.delete(compute_residue_errors(fitted, self.peptide), 2).max(), 0.5)
        self.assertIn("does not support 1.", self.fit_run.summary()[0])
        panels = self.open_panels(self.fit_run, "residues")
        self.assertIn("LYS A3", panels["Fit in density"].figure.axes[0].get_title())
        q_scores = panels["Scores"].figure.axes[1].collections[0].get_offsets()[:, 1]
        self.assertEqual(q_scores.argmin(), 2)

    def test_maps_have_viewers_without_xmipp(self):
        overlay = (
            self.open_panels(self.variance_run, "variance")["Map slices"].figure.axes[0].images[0]
        )
        self.assertGreater(np.ptp(overlay.get_array().astype(int), axis=2).max(), 100)
        curve = (
            self.open_panels(self.reconstruct_run, "map")["FSC"].figure.axes[0].lines[0].get_ydata()
        )
        self.assertEqual(list(curve), self.reconstruct_run.getReport()["fsc"][1:])
        volume = self.classify3d_run.outputBestVolume
        self.assertIn(MlfVolumeViewer, pwem.Domain.findViewers(volume, DESKTOP_TKINTER))
        MlfVolumeViewer(project=self.window.project, parent=self.window).visualize(volume)
        *_, window = find_widgets(self.window.root, FigureWindow)
        self.assertEqual(len(window.figure.axes[0].images), 6)
