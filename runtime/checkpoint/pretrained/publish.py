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
from shardfx.runtime.checkpoint.storage import Location

_HIDDEN = re.compile(r"\.shardfx-([0-9a-f]{12})-")
_CONFIGS = ("config.json", "adapter_config.json")


class Staging:
    """The files of one export, from when they are written until they have their final names."""

    def __init__(self, folder: Location, stem: str, progress: Callable[[], None]) -> None:
        self._folder, self._stem, self._progress = folder, stem, progress
        self._id = uuid.uuid4().hex[:12]
        self._hidden: dict[str, Location] = {}  # by final name
        self._configs: dict[str, Any] = {}
        folder.make_folder()
        self.clean_up()

    def file(self, name: str) -> Location:
        """Return where to write the file that will be called `name`."""
        suffix = next(
            (suffix for suffix in (".safetensors", ".safetensors.index.json") if name.endswith(suffix)),
            ".tmp",
        )
        return self._hidden.setdefault(
            name, self._folder / f".shardfx-{self._id}-{len(self._hidden)}{suffix}"
        )

    def add(self, name: str, data: bytes) -> None:
        self.file(name).write(data)
        if name in _CONFIGS:
            self._configs[name] = json.loads(data)

    def publish(self, weight_map: Mapping[str, str], total_bytes: int, is_transformers: bool) -> None:
        """Give the files their final names. `weight_map` says which file holds each tensor."""
        folder, single, index = (
            self._folder,
            f"{self._stem}.safetensors",
            f"{self._stem}.safetensors.index.json",
        )
        existing = folder.names()
        parts = sorted(set(weight_map.values()) - {single})
        others = [name for name in self._hidden if name not in (single, *parts)]

        def index_of(rename: Callable[[str], str]) -> dict[str, Any]:
            files = {key: rename(name) for key, name in weight_map.items()}
            return {"metadata": {"total_size": total_bytes}, "weight_map": files}

        hidden_index = index_of(lambda name: self.file(name).name)
        changed = [
            name for name, config in self._configs.items() if name in existing and not self._has(name, config)
        ]
        if changed and is_transformers:
            (switch := self.file("temporary.safetensors.index.json")).write(_json(hidden_index))
            self._replace("config.json", self._configs["config.json"] | {WEIGHTS_KEY: switch.name})
        else:
            for name in changed:
                (folder / name).delete()  # so that the new weights cannot load with the old config
        for name in others:
            if name not in changed:
                self._move(name)
        if parts:
            self._replace(index, hidden_index)
            (folder / single).delete()
        elif changed and is_transformers:
            self.file(single).copy_to(self.file("copy"))
            self.file("copy").move_to(folder / single)
        else:
            self._move(single)
        if not parts:
            (folder / index).delete()
        for name in existing:
            if re.fullmatch(rf"{self._stem}-\d{{5}}-of-\d{{5}}\.safetensors", name):
                (folder / name).delete()
        for name in parts:
            self.file(name).copy_to(folder / name)
            self._progress()
        if parts:
            self._replace(index, index_of(str))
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
                found
                for name in readers
                for found in _HIDDEN.findall((self._folder / name).read().decode("latin-1"))
            }
            for name in names:
                if (match := _HIDDEN.match(name)) and match[1] not in needed:
                    (self._folder / name).delete()

    def _has(self, name: str, config: Any) -> bool:
        try:
            return bool(_unordered(json.loads((self._folder / name).read())) == _unordered(config))
        except (ValueError, AttributeError):
            return False

    def _move(self, name: str) -> None:
        target = self._folder / name
        if "/" in name:
            target.parent.make_folder()
        self.file(name).move_to(target)
        self._progress()

    def _replace(self, name: str, contents: Any) -> None:
        (temporary := self.file("temporary")).write(_json(contents))
        temporary.move_to(self._folder / name)


def _json(contents: Any) -> bytes:
    return (json.dumps(contents, indent=2) + "\n").encode()


def _unordered(config: Mapping[str, Any]) -> dict[str, Any]:
    """PEFT writes its set of target modules in an order that differs between processes."""
    targets = config.get("target_modules")
    return {**config, "target_modules": sorted(targets) if isinstance(targets, list) else targets}
