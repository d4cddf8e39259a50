"""setuptools' build backend, with requirements that depend on the machine.

Listing torch in pyproject.toml would unpack gigabytes into the isolated build environment for the
sake of a hundred headers, and hide which torch the user really has.
"""

from setuptools.build_meta import *  # noqa: F403

from build_support import cuda, libtorch


def get_requires_for_build_wheel(config_settings: object = None) -> list[str]:
    torch = libtorch.installed() or libtorch.download()
    if torch is None:
        return [libtorch.REQUIREMENT, *cuda.requirements(None)]
    return cuda.requirements(torch)


get_requires_for_build_editable = get_requires_for_build_wheel
