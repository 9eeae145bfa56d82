"""What both pip and colcon need; the rest is in pyproject.toml."""

from pathlib import Path

from setuptools import find_packages, setup


def files(pattern: str) -> list[str]:
    return sorted(str(path) for path in Path().glob(pattern))


setup(
    name="citynav",
    python_requires=">=3.10",
    package_dir={"": "src"},
    py_modules=["_citynav_start"],
    packages=find_packages("src"),
    # src/citynav/config links to config/, so presets are found however the package is installed.
    package_data={
        "citynav": [
            "py.typed",
            "config/*.*",
            "config/kilted/*",
            "evaluation/report/*.html",
            "ros/operator/static/*",
        ]
    },
    data_files=[
        ("share/ament_index/resource_index/packages", ["resource/citynav"]),
        ("share/citynav", ["package.xml"]),
        ("share/citynav/launch", files("launch/*.py")),
        ("share/citynav/config", files("config/*.*")),
        ("share/citynav/config/kilted", files("config/kilted/*")),
        ("lib/citynav", files("resource/executables/*")),
    ],
)
