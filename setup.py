"""Builds the gather kernel. Without a compiler the package still installs, on the NumPy twin."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "shardloader.columns._kernel",
            ["shardloader/columns/_kernel.c"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
