"""Replaces the weights in a model folder so that, at every moment, the old or the new ones load completely.

New files are first written under hidden names. A single weights file then replaces the old one with one
rename. Several files cannot, because they have the same names as the old ones. So the index is replaced
twice: first by one that lists the hidden names, and then, once the files also have their final names, by the
final index. If config.json changes too, a temporary config that names the hidden index switches both at once.
"""

from __future__ import annotations

import contextlib
import json
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from shardfx.runtime.checkpoint.pretrained.files import WEIGHTS_KEY
from shardfx.runtime.checkpoint.pretrained.libraries import Tensors
from shardfx.runtime.checkpoint.pretrained.writer import Writer
from shardfx.runtime.checkpoint.storage import Location

_HIDDEN = re.compile(r"\.shardfx-([0-9a-f]{12})-")
_CONFIGS = ("config.json", "adapter_config.json")


class Staging:
    """The files of one export, from when they are written until they have their final names."""

    def __init__(self, folder: Location, stem: str, progress: Callable[[], None]) -> None:
        self._folder, self._stem, self._progress = folder, stem, progress
        self._single, self._index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
        self._id = uuid.uuid4().hex[:12]
        self._hidden: dict[str, Location] = {}  # by final name
        self._configs: dict[str, Any] = {}
        self._weights: Mapping[str, Tensors] = {}
        self._config_can_redirect = False
        folder.make_folder()
        self.clean_up()

    def add(self, files: Mapping[str, bytes]) -> None:
        for name, data in files.items():
            self._file(name).write(data)
            if name.rpartition("/")[2] in _CONFIGS:
                self._configs[name] = json.loads(data)

    def add_weights(self, files: Mapping[str, Tensors], is_transformers: bool) -> Writer:
        """Plan the weights files, given meta tensors for each, and return the writer for their values."""
        self._weights, self._config_can_redirect = files, is_transformers
        return Writer({self._file(name): metas for name, metas in files.items()}, self._progress)

    def publish(self) -> None:
        """Give the files their final names."""
        existing = self._folder.names()
        changed = [name for name, config in self._configs.items() if self._has_other(name, config)]
        is_redirected = bool(changed) and self._config_can_redirect
        if not is_redirected:
            for name in changed:
                (self._folder / name).delete()  # so that the new weights cannot load with the old config
        for name in list(self._hidden):
            if name not in (self._single, *self._weights, *changed):
                self._move(name)
        if is_redirected:
            (index := self._file(self._index)).write(_json(self._index_contents(hidden=True)))
            self._replace("config.json", self._configs["config.json"] | {WEIGHTS_KEY: index.name})
        if len(self._weights) > 1:
            self._replace(self._index, self._index_contents(hidden=True))
            self._delete_old_weights(existing, self._single)
            for name in self._weights:
                self._file(name).copy_to(self._folder / name)
                self._progress()
            self._replace(self._index, self._index_contents(hidden=False))
        elif self._single in self._hidden:  # PEFT writes adapters other than "default" to subfolders
            source = self._file(self._single)
            if is_redirected:  # the config still refers to the hidden name
                source = self._file("copy")
                self._file(self._single).copy_to(source)
            source.move_to(self._folder / self._single)
            self._delete_old_weights(existing, self._index)
        for name in changed:
            self._move(name)
        self.clean_up()

    def clean_up(self) -> None:
        """Delete the hidden files of every export that no index or config in the folder refers to."""
        with contextlib.suppress(OSError):
            names = self._folder.names()
            readers = [
                name
                for name in names
                if name == "config.json" or name.endswith("model.safetensors.index.json")
            ]
            needed = {
                export_id
                for name in readers
                for export_id in _HIDDEN.findall((self._folder / name).read().decode("latin-1"))
            }
            for name in names:
                if (match := _HIDDEN.match(name)) and match[1] not in needed:
                    (self._folder / name).delete()

    def _file(self, name: str) -> Location:
        """Return the hidden file that will be called `name`. Readers tell a file's format by its suffix."""
        suffix = "".join(name.partition(".safetensors")[1:]) or ".tmp"
        return self._hidden.setdefault(
            name, self._folder / f".shardfx-{self._id}-{len(self._hidden)}{suffix}"
        )

    def _index_contents(self, hidden: bool) -> dict[str, Any]:
        weight_map = {
            key: self._file(name).name if hidden else name
            for name, metas in self._weights.items()
            for key in metas
        }
        total_bytes = sum(meta.nbytes for metas in self._weights.values() for meta in metas.values())
        return {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}

    def _delete_old_weights(self, existing: list[str], main_file: str) -> None:
        (self._folder / main_file).delete()
        for name in existing:
            if re.fullmatch(rf"{self._stem}-\d{{5}}-of-\d{{5}}\.safetensors", name):
                (self._folder / name).delete()

    def _has_other(self, name: str, config: Any) -> bool:
        """Whether the folder has the file `name`, with other contents than `config`."""
        file = self._folder / name
        try:
            return file.is_file() and _unordered(json.loads(file.read())) != _unordered(config)
        except (ValueError, AttributeError):
            return True

    def _move(self, name: str) -> None:
        target = self._folder / name
        if "/" in name:
            target.parent.make_folder()
        self._file(name).move_to(target)
        self._progress()

    def _replace(self, name: str, contents: Any) -> None:
        (temporary := self._file("temporary")).write(_json(contents))
        temporary.move_to(self._folder / name)


def _json(contents: Any) -> bytes:
    return (json.dumps(contents, indent=2) + "\n").encode()


def _unordered(config: Mapping[str, Any]) -> dict[str, Any]:
    """PEFT writes its set of target modules in an order that differs between processes."""
    targets = config.get("target_modules")
    return {**config, "target_modules": sorted(targets) if isinstance(targets, list) else targets}
