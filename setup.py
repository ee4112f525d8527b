"""Declares the optional C extension. All other metadata is in setup.cfg."""

from pathlib import Path

import numpy
from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "hetps._comm._native",
            sources=["hetps/_comm/native/module.c"],
            depends=sorted(map(str, Path("hetps/_comm/native").glob("*.h"))),
            include_dirs=[numpy.get_include()],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-O3", "-std=gnu11"],
            py_limited_api=True,
            optional=True,
        )
    ]
)
