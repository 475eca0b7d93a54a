"""Builds the gather kernel. Without a compiler the package still installs, on the NumPy twin."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "shardloader.columns._kernel",
            sorted(glob("shardloader/columns/native/*.c")),
            depends=["shardloader/columns/native/kernel.h"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
