"""Windows's rule for files in use, checked on any system.

Windows cannot replace, rename, overwrite or delete a file that a process has open or mapped. Under `watch`,
each such step of this process is held against all that it and its descendants have open or mapped.
"""

import builtins
import io
import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil


def watch(log, patch=setattr):
    """Wrap each function that takes such a step, so that it adds a line to `log` for each file in its way."""
    plain_open = open

    def wrap(module, name, paths_of):
        function = getattr(module, name)

        def checked(*arguments, **keywords):
            # A removal relative to a folder's descriptor is part of an `rmtree`, which was checked whole.
            if keywords.get("dir_fd") is None and (found := _holders_of(paths_of(*arguments, **keywords))):
                with plain_open(log, "a") as file:
                    file.writelines(f"{name}: {line}\n" for line in found)
            return function(*arguments, **keywords)

        patch(module, name, checked)

    for name in ("replace", "rename"):
        wrap(os, name, lambda old, new: [old, new])
    for module, name in ((os, "unlink"), (os, "remove"), (shutil, "rmtree")):
        wrap(module, name, lambda path, *_, **__: [path])
    for module in (builtins, io):
        wrap(module, "open", _overwritten_by_open)


def _overwritten_by_open(file, mode="r", *_, **__):
    """`tempfile` passes the temporary folder itself, with an opener that makes a new file in there."""
    return [file] if "w" in mode and not os.path.isdir(file) else []


def _holders_of(paths):
    """Return a line for each file at or below these paths that is open or mapped."""
    places = [Path(os.fsdecode(path)).resolve() for path in paths if not isinstance(path, int)]
    # The lock file is meant to be held. Where it cannot be removed, filelock removes it after the release.
    places = [place for place in places if (place.is_file() or place.is_dir()) and place.suffix != ".lock"]
    if not places:
        return []
    root, found = psutil.Process(), []
    for process in [*root.children(recursive=True), root]:
        with suppress(psutil.NoSuchProcess):
            held = {each.path for each in [*process.open_files(), *process.memory_maps()]}
            holder = "this process" if process is root else "a child"
            inside = [path for path in held for place in places if f"{path}/".startswith(f"{place}/")]
            found += [f"{holder} holds {path}" for path in inside]
    return found
