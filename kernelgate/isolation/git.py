"""The few things that we ask of git. None of them writes to the user's tree, index or branches."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from kernelgate.errors import SetupError

_SUBMODULE = "160000"
# A hook that starts us sets these, and they would lead git astray in any other folder.
HOOK_VARIABLES = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE", "GIT_PREFIX")


def run(folder: Path, *arguments: str, index: Path | None = None) -> str:
    environment = {name: value for name, value in os.environ.items() if name not in HOOK_VARIABLES}
    if index:
        environment["GIT_INDEX_FILE"] = str(index)
    settings = ("core.splitIndex=false", "core.sparseCheckout=false", f"core.hooksPath={os.devnull}")
    command = ["git", "--no-optional-locks", *(word for setting in settings for word in ("-c", setting)), *arguments]
    try:
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=False)
    except FileNotFoundError:
        raise SetupError("git is not installed") from None
    if done.returncode:
        raise SetupError(f"git {arguments[0]} failed in {folder}: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout)


def top(folder: Path) -> Path:
    return Path(run(folder, "rev-parse", "--show-toplevel").removesuffix("\n")).resolve()


def resolve(folder: Path, ref: str) -> str:
    """The hash of the commit that `ref` names."""
    shallow = run(folder, "rev-parse", "--is-shallow-repository").strip() == "true"
    try:
        return run(folder, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}").strip()
    except SetupError:
        hint = "; it is a shallow clone, so fetch that commit, or all with `git fetch --unshallow`" if shallow else ""
        raise SetupError(f"{ref!r} names no commit in this repository{hint}") from None


def working_files(folder: Path) -> list[str]:
    """The tracked and untracked files that aren't ignored. A nested repository is listed as one folder."""
    names = run(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    return list(dict.fromkeys(filter(None, names)))


def ignored(folder: Path) -> Iterator[Path]:
    """The ignored files of the repository at `folder` and of those nested in it. A wholly ignored folder is one."""
    names = run(folder, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory").split("\0")
    yield from (folder / name for name in names if name)
    for name in working_files(folder):
        if not (folder / name).is_symlink() and (folder / name / ".git").exists():
            yield from ignored(folder / name)


def export(repository: Path, commit: str, destination: Path) -> None:
    """Writes out a commit, with those submodules that are checked out. `git archive` would obey export-ignore."""
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        index = Path(scratch, "index")
        run(repository, "read-tree", commit, index=index)
        run(repository, "checkout-index", "--all", f"--prefix={destination}/", index=index)
        submodules = _submodules(run(repository, "ls-files", "-z", "--stage", index=index), 1)
    for name, wanted in submodules.items():
        if (repository / name / ".git").exists():
            export(repository / name, wanted, destination / name)


def stale_submodules(repository: Path, commit: str) -> Iterator[Path]:
    """The submodules that were added or bumped since `commit`, but aren't checked out as the index names them."""
    # An entry of a tree has the hash as its third fact, and one of the index as its second.
    before = _submodules(run(repository, "ls-tree", "-rz", commit), 2) if commit else {}
    for name, wanted in _submodules(run(repository, "ls-files", "-z", "--stage"), 1).items():
        folder = repository / name
        present = (folder / ".git").exists()
        if wanted != before.get(name) and not (present and run(folder, "rev-parse", "HEAD").strip() == wanted):
            yield folder
        elif present:
            yield from stale_submodules(folder, before.get(name, ""))


def _submodules(listing: str, column: int) -> dict[str, str]:
    entries = (entry.partition("\t") for entry in listing.split("\0") if entry.startswith(_SUBMODULE))
    return {name: facts.split()[column] for facts, _, name in entries}
