"""Print the requirements of the project and of its extras, each pinned to its lower bound.

    python -m tools.generate.lowest_versions [jax|hub]

`make test-oldest` installs these, to show that the bounds are true. They take three environments, because JAX
and KerasHub do not install beside the oldest TensorFlow. With the name of one of those two environments, its
extras are pinned and the project's own requirements are left open. Without, those are pinned, and so is every
other extra that is for users.

This runs before anything is installed, so it may import only the standard library.
"""

import sys
import tomllib

from tools import ROOT

APART = {"jax": ["jax"], "hub": ["hub", "genai"]}  # the extras in each of the two further environments

project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
if sys.argv[1:]:
    pinned = [each for name in APART[sys.argv[1]] for each in extras[name]]
    left_open = project["dependencies"]
else:
    others = [name for name in extras if name not in (*APART["jax"], *APART["hub"], "test", "bench")]
    pinned, left_open = project["dependencies"] + [each for name in others for each in extras[name]], []
print(*(requirement.replace(">=", "==") for requirement in pinned), *left_open, sep="\n")
