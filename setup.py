"""Builds the native core. Everything else is declared in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "halay._native",
            sources=sorted(glob("native/*.c")),
            depends=sorted(glob("native/*.h")),
            libraries=["dl"],
            define_macros=[("Py_LIMITED_API", "0x030B0000"), ("_GNU_SOURCE", None)],
            # A fused multiply-add would round differently from one vector level to the next.
            extra_compile_args=["-std=gnu11", "-O2", "-g0", "-ffp-contract=off", "-fvisibility=hidden"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
