"""Installs the simulated GPU as soon as torch is imported, so that programs run on it unchanged.

Python imports this file when it starts, since `run` puts this folder on PYTHONPATH.
"""

import importlib.machinery
import os
import sys


class AfterTorch:
    def find_spec(self, name, path, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == "torch" else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_install(module):
                execute(module)
                from simulator.install import install

                install()

            spec.loader.exec_module = execute_and_install
        return spec


if "SIMULATED_CARDS" in os.environ:
    sys.meta_path.insert(0, AfterTorch())
