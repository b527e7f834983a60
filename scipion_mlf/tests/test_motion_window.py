"""A region drawn on the landscape of a motion becomes a particle set, in Scipion's real window."""

import os
import shutil
import subprocess
import tkinter as tk
from pathlib import Path
from unittest import skipUnless

import numpy as np
from matplotlib.backend_bases import MouseEvent
from PIL import ImageGrab
from pyworkflow.gui.project import ProjectWindow

from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.protocols import ProtMlfCovariance
from scipion_mlf.report.covariance_charts import create_landscape_chart
from scipion_mlf.report.figures import draw_charts
from scipion_mlf.viewers import MlfCovarianceViewer
from scipion_mlf.viewers.landscape_window import LandscapeWindow
from scipion_mlf.viewers.motion import create_motion_panels

from .project import ProjectTest, update_run, wait_until
from .synthetic import compute_correlation, simulate_dataset


def drag_mouse(window, points):
    """Drag with the left button through `points`, which are in data coordinates."""
    window.update()
    canvas, pixels = window.figure.canvas, window.figure.axes[0].transData.transform(points)
    names = ["button_press_event", *["motion_notify_event"] * len(points), "button_release_event"]
    for name, (x, y) in zip(names, [pixels[0], *pixels, pixels[-1]]):
        canvas.callbacks.process(name, MouseEvent(name, canvas, x, y, 1))
    window.lift()
    window.update()
    if directory := os.environ.get("MLF_SCREENSHOTS"):
        ImageGrab.grab().save(Path(directory, f"region_of_{len(points)}_points.png"))


@skipUnless(shutil.which("Xvfb"), "needs Xvfb")
class TestMlfMotionWindow(ProjectTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        # Tk aborts the process if the X server exits first; -terminate waits for the last client.
        argv = ["Xvfb", "-terminate", "-displayfd", "1", "-screen", "0", "1400x1100x24"]
        server = subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        os.environ["DISPLAY"] = f":{int(server.stdout.readline())}"
        tk.Tk().destroy()  # Tk keeps this connection open until the process exits.
        cls.window = ProjectWindow(cls.proj.path)

    def test_interval_of_a_curve_becomes_a_particle_set(self):
        rng = np.random.default_rng(0)
        body = GaussianPhantom.create_random_molecule(rng)
        arm = GaussianPhantom.create_random_cluster(rng, np.array([0.13, 0, 0.2]), 0.05, 30).centers
        shifts = np.outer(np.linspace(-0.05, 0.05, 21), [0, 1, 0])
        states = [body + GaussianPhantom(arm + shift, 0) for shift in shifts]
        dataset = simulate_dataset(self.data_directory, rng, states, 600)
        particle_import = self.importParticles(dataset, with_poses=True)
        run = self.createRun(ProtMlfCovariance, particle_import, components=3, frames=4, classes=2)
        self.launchProtocol(run)
        self.assertEqual([volume.hasHalfMaps() for volume in run.outputTrajectory], [True] * 4)
        self.assertEqual(len(run.outputEigenvolumes), 3)  # stored workflows give an integer
        self.assertIn("open curve", run.summary()[0])
        positions = {p.getObjId(): p._mlfPosition1.get() for p in run.outputGoodParticles}
        labels = dataset.labels[np.array(list(positions)) - 1]
        self.assertGreater(abs(compute_correlation(list(positions.values()), labels)), 0.9)

        project = self.window.project
        update_run(project, run := project.getProtocol(run.getObjId()))
        viewer = MlfCovarianceViewer(project=project, protocol=run, parent=self.window)
        self.window.root.after(100, self.window.root.quit)
        viewer.visualize(run, windows=self.window)
        panels, results = create_motion_panels(viewer), (run.getResultsDirectory(), run.getReport())
        self.assertIsNotNone(panels["Trajectory slices"](*results))
        panels["Landscape and region selection"](*results)
        window = viewer.getTkRoot().winfo_children()[-1]
        drag_mouse(window, [(0.2, 0.5), (0.45, 0.5)])
        window.subset_button.invoke()
        subset = project.getRuns(refresh=True)[-1]
        wait_until(project, [subset])
        expected = {key for key, position in positions.items() if 0.2 <= position <= 0.45}
        self.assertGreater(len(expected), 100)
        self.assertLess(len(subset.outputParticles.getIdSet() ^ expected), 6)  # within a pixel

    def test_outline_on_a_surface_selects_the_particles_inside(self):
        positions = np.random.default_rng(0).random((2000, 2))
        path = [[0.2, 0.3], [0.5, 0.4], [0.8, 0.7]]
        modes = [{"number": 1, "position": path[0], "population": 1}]
        motion = {"density": np.eye(9), "frames": path, "path": path, "modes": modes}
        figure = draw_charts([create_landscape_chart(motion, positions)])
        window = LandscapeWindow(self.window.root, "Landscape", figure, positions, str)
        drag_mouse(window, [(0.1, 0.1), (0.9, 0.1), (0.1, 0.9)])
        expected = (positions.min(axis=1) > 0.1) & (positions.sum(axis=1) < 1)
        self.assertGreater(np.mean(window.is_selected == expected), 0.98)
