"""Builds the native code. Without a compiler the package still installs, on the NumPy twin."""

import sysconfig
from glob import glob

import numpy
from setuptools import Extension, setup

# One wheel serves every Python from 3.11 on, but free-threaded ones have no limited API.
LIMITED = not sysconfig.get_config_var("Py_GIL_DISABLED")


def extension(name, sources, **options):
    return Extension(
        name,
        sorted(glob(sources)),
        define_macros=[("Py_LIMITED_API", "0x030B0000")] if LIMITED else [],
        extra_compile_args=["-O3", "-fvisibility=hidden"],
        py_limited_api=LIMITED,
        optional=True,
        **options,
    )


setup(
    ext_modules=[
        extension(
            "shardloader.columns._kernel",
            "shardloader/columns/native/*.c",
            depends=["shardloader/columns/native/kernel.h"],
            include_dirs=[numpy.get_include()],
        ),
        extension("shardloader.memory._guard", "shardloader/memory/guard.c"),
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if LIMITED else {},
)
