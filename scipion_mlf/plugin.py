"""The plugin class that Scipion loads. There are no binaries to install."""

import os

import pwem
from pyworkflow.utils import Environ


class Plugin(pwem.Plugin):
    __module__ = "scipion_mlf"  # Scipion locates the plugin's files by this module name.
    _url = ""  # Help would show that of scipion-em; each protocol links to the manual instead.

    @classmethod
    def getEnviron(cls) -> Environ:
        # Open MPI 4 and 5 would otherwise bind all the threads of a rank to one core.
        variables = ("OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy")
        return Environ({**dict.fromkeys(variables, "none"), **os.environ})
