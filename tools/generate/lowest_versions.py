"""Print the requirements of the project and of its extras, each pinned to its lower bound.

    python -m tools.generate.lowest_versions [jax]

`make test-oldest` installs these, to show that the bounds are true. They take two environments, because JAX
needs a later ml_dtypes than the oldest TensorFlow accepts. With `jax`, that extra is pinned and the project's
own requirements are left open. Without, those are pinned, and so is every other extra that is for users.

This runs before anything is installed, so it may import only the standard library.
"""

import sys
import tomllib

from tools import ROOT

project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
if sys.argv[1:] == ["jax"]:
    pinned, left_open = extras["jax"], project["dependencies"]
else:
    others = [name for name in extras if name not in ("jax", "hub", "test", "bench")]
    pinned, left_open = project["dependencies"] + [each for name in others for each in extras[name]], []
print(*(requirement.replace(">=", "==") for requirement in pinned), *left_open, sep="\n")
