"""Builds threatscope-runtime, installs it as a lane would, and measures it. The tests use this too."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
MOST_MB = 450
# What `python -m venv` puts into every environment.
_INSTALLERS = ("pip", "pip-*", "setuptools", "setuptools-*", "pkg_resources", "_distutils_hack")


def pip(python, *arguments):
    """Run pip for the interpreter `python`. Its output is shown only if it fails."""
    command = [sys.executable, "-m", "pip", "--python", str(python), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": ""})
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stdout}{done.stderr}")


def build_wheel(project, folder):
    """Build the project in the repository's folder `project` into a new folder in `folder`, and return the wheel."""
    wheel_folder = folder / f"wheel-{(ROOT / project).name}"
    pip(sys.executable, "wheel", "--no-deps", "--wheel-dir", wheel_folder, ROOT / project)
    (wheel,) = wheel_folder.glob("*.whl")
    return wheel


def create_environment(folder, wheel):
    """Make a virtual environment in `folder`, install `wheel` with its pinned dependencies, and return `folder`."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip(folder / "bin" / "python", "install", "--constraint", ROOT / "constraints.txt", wheel)
    return folder


def disk_usage_mb(*paths):
    """Return the millions of bytes that these folders take on the disk, as `du` counts them."""
    lines = subprocess.run(["du", "-sk", *paths], check=True, capture_output=True, text=True).stdout.splitlines()
    return sum(int(line.split()[0]) for line in lines) * 1024 / 1e6


def installed_mb(environment):
    """Return the size of a virtual environment with its bytecode, less pip and setuptools."""
    installers = [path for name in _INSTALLERS for path in environment.glob(f"lib/*/site-packages/{name}")]
    return disk_usage_mb(environment) - disk_usage_mb(*installers)
