"""The model folder: `model.json` and the files it lists. docs/model-folder.md gives the format.

Listed files are named after their content and written first; replacing `model.json` then switches
from the old model to the new in one step, so a crash leaves one or the other whole.
"""

import hashlib
import json
import os
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

from edgewise.data.errors import InputError
from edgewise.data.writing import write_atomically

FORMAT = "edgewise-model"
VERSION = 1
MANIFEST = "model.json"

_LISTED_NAME = re.compile(r"[a-z]+-[0-9a-f]{12}\.[a-z]+")


def check_destination(folder: Path, *, overwrite: bool) -> None:
    """Raise unless a model may be saved in `folder`. Call it before the work of training too."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir():
        raise InputError(f"Cannot save a model in {folder}: {existing} is a file, not a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise InputError(f"Cannot save a model in {folder}: {existing} is not writable.")
    manifest = folder / MANIFEST
    if not manifest.exists():
        return
    # Looking for the marker, without parsing, lets --overwrite replace a truncated model too.
    if manifest.stat().st_size and FORMAT.encode() not in manifest.read_bytes():
        raise InputError(f"{manifest} was not written by edgewise. Choose another folder.")
    if not overwrite:
        raise InputError(f"{folder} already holds a model. Choose another, or use --overwrite.")


def write_folder(
    folder: Path, description: dict[str, Any], files: dict[str, bytes], *, overwrite: bool
) -> None:
    """Save `description` and `files`, whose keys are plain names such as "weights.safetensors"."""
    check_destination(folder, overwrite=overwrite)
    replaced = own_files(folder)
    listed = {}
    for name, content in files.items():
        digest = hashlib.sha256(content).hexdigest()
        listed[name] = {"name": name.replace(".", f"-{digest[:12]}."), "sha256": digest}
        write_atomically(folder / listed[name]["name"], content)
    header = {"format": FORMAT, "version": VERSION, "written_by": version("edgewise")}
    text = json.dumps(
        {**header, "files": listed, **description}, indent=1, ensure_ascii=False, allow_nan=False
    )
    write_atomically(folder / MANIFEST, f"{text}\n".encode())
    for path in set(replaced) - set(own_files(folder)):
        path.unlink(missing_ok=True)


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if not path.is_file():
        problem = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
        raise InputError(f"{folder} is not a model folder: {problem}.")
    try:
        manifest = json.loads(path.read_bytes())
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise InputError(f"{path} was not written by edgewise.")
        if manifest["version"] > VERSION:
            raise too_new(folder, f"format version {manifest['version']}")
        if not all(_LISTED_NAME.fullmatch(file["name"]) for file in manifest["files"].values()):
            raise damaged(folder, f"{MANIFEST} lists a file that is no part of a model")
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise damaged(folder, f"{MANIFEST} is truncated or altered") from error
    return manifest


def read_folder(folder: Path) -> tuple[dict[str, Any], dict[str, bytes]]:
    """The manifest, and the checked content of each file that it lists."""
    manifest = read_manifest(folder)
    files = {}
    for name, file in manifest["files"].items():
        path = folder / file["name"]
        if not path.is_file():
            raise damaged(folder, f"{path.name} is missing")
        files[name] = path.read_bytes()
        if hashlib.sha256(files[name]).hexdigest() != file.get("sha256"):
            raise damaged(folder, f"{path.name} is truncated or altered")
    return manifest, files


def own_files(folder: Path) -> list[Path]:
    """The files of the model in `folder`; none if it holds no model that we can read."""
    try:
        listed = read_manifest(folder)["files"].values()
    except InputError:
        return []
    return [folder / MANIFEST, *(folder / file["name"] for file in listed)]


def damaged(folder: Path, problem: str) -> InputError:
    return InputError(f"The model in {folder} is damaged: {problem}. Copy or train it again.")


def too_new(folder: Path, feature: str) -> InputError:
    return InputError(
        f"The model in {folder} uses {feature}, which is newer than edgewise "
        f"{version('edgewise')} can read. Upgrade edgewise."
    )
