"""Build the package that settings.ini describes, with that file and the studies inside it."""

import shutil
from configparser import ConfigParser
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

settings = ConfigParser(interpolation=None, delimiters=["="])
settings.read("settings.ini", encoding="utf-8")
package = settings["package"]


class BuildWithStudies(build_py):
    """Put the files that `icd_hier.core.files.project_file` looks for into the wheel."""

    def run(self) -> None:
        target = Path(self.build_lib) / package["name"]
        shutil.rmtree(target, ignore_errors=True)  # an earlier build may hold modules that are gone
        super().run()
        if not self.editable_mode:
            shutil.copy("settings.ini", target)
            shutil.copytree("resources", target / "resources")
            shutil.copytree("nbs/studies", target / "nbs/studies", ignore=shutil.ignore_patterns(".*"))


setup(
    name=package["name"],
    version=package["version"],
    description=package["description"],
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license=package["license"],
    python_requires=package["python"],
    packages=find_packages(include=["icd_hier*"]),
    package_data={"icd_hier": ["py.typed"]},
    install_requires=package["requirements"].split(),
    extras_require={extra: package[f"{extra}_requirements"].split() for extra in ["lab", "bench", "dev"]},
    entry_points={"console_scripts": package["console_scripts"].split()},
    cmdclass={"build_py": BuildWithStudies},
)
