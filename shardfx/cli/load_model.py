"""Build the model and the example that the command line's MODEL names."""

from __future__ import annotations

import contextlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardfx.compiler.errors import ShardfxError
from shardfx.compiler.ir.dtypes import DTYPES
from shardfx.compiler.spec.source import suggestion

# For a config that names no class with a loss, in order of preference.
_TASKS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")
# Of --batch times --seq. A plan needs only shapes, but verify computes with them on the CPU.
_MOST_TOKENS_TO_PLAN, _MOST_TOKENS_TO_VERIFY = 2**32, 2**20
_TOKENS_A_SAMPLE = 256  # what an image or a recording counts as


@dataclass(frozen=True)
class LoadedModel:
    model: nn.Module
    example: tuple[Any, ...] | Mapping[str, Any]
    loss: Callable[..., Any] | None = None


def load(
    name: str, batch: int | None, seq: int | None, dtype: str | None, *, with_values: bool
) -> LoadedModel:
    """An `hf:` model has random weights if `with_values`, and is otherwise on the meta device."""
    if name.startswith("hf:"):
        return _from_config(name.removeprefix("hf:"), batch, seq, dtype, with_values)
    file, _, function = name.rpartition(":")
    if not file.endswith(".py") or not function:
        raise ShardfxError(f"cannot tell what model {name} is. Write FILE.py:FUNCTION, or hf:NAME_OR_FOLDER.")
    if batch or seq or dtype:
        raise ShardfxError(f"--batch, --seq and --dtype are for hf: models. Set them in {name} instead.")
    return _from_file(Path(file), function)


def _from_file(path: Path, function: str) -> LoadedModel:
    if not path.is_file():
        raise ShardfxError(f"there is no file {path}. The working directory is {Path.cwd()}.")
    # As when Python runs the file: its neighbours can be imported. The module's name can clash with none.
    sys.path.insert(0, str(path.resolve().parent))
    recipe = importlib.util.spec_from_file_location("__shardfx_model__", path.resolve())
    assert recipe is not None and recipe.loader is not None
    module = sys.modules[recipe.name] = importlib.util.module_from_spec(recipe)
    with _blaming(f"importing {path}", path):
        recipe.loader.exec_module(module)
    if not callable(getattr(module, function, None)):
        defined = [name for name, value in vars(module).items() if inspect.isfunction(value)]
        hint = suggestion(function, defined, "functions") if defined else "It defines none."
        raise ShardfxError(f"{path} has no function {function}. {hint}")
    with _blaming(f"calling {function}()", path):
        result = getattr(module, function)()
    match result:
        case (nn.Module() as model, tuple() | list() | Mapping() as example, *rest):
            if not rest or (len(rest) == 1 and (rest[0] is None or callable(rest[0]))):
                return LoadedModel(model, example if isinstance(example, Mapping) else tuple(example), *rest)
    kinds = ", ".join(type(item).__name__ for item in (result if isinstance(result, tuple) else [result]))
    raise ShardfxError(
        f"{function}() returned ({kinds}). It must return (model, example) or (model, example, loss), where "
        "example is a tuple of positional inputs or a dict of keyword ones."
    )


@contextlib.contextmanager
def _blaming(doing: str, path: Path | None = None) -> Iterator[None]:
    """Report a failure of code that is not ours in a line or two, with its place in the user's file."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        places = [
            f"\n  {path}:{frame.lineno}: {frame.line}"
            for frame in frames
            if path and frame.filename == str(path.resolve())
        ]
        raise ShardfxError(
            f"{doing} failed: {type(error).__name__}: {error}{''.join(places[-1:])}"
        ) from error


def _from_config(
    name: str, batch: int | None, seq: int | None, dtype: str | None, with_values: bool
) -> LoadedModel:
    if batch is None:
        raise ShardfxError("an hf: model needs --batch, the global batch size, and for text --seq too.")
    limit = _MOST_TOKENS_TO_VERIFY if with_values else _MOST_TOKENS_TO_PLAN
    if (tokens := batch * (seq or _TOKENS_A_SAMPLE)) > limit:
        raise ShardfxError(
            f"--batch {batch} with {seq or _TOKENS_A_SAMPLE} tokens a row makes {tokens:,} tokens, and "
            f"the limit of this command is {limit:,}. Pass a smaller --batch or --seq."
        )
    if (not name or name.startswith((".", "/"))) and not (name and Path(name).exists()):
        raise ShardfxError(
            f"there is no folder {name!r}. Write hf:FOLDER, or a name such as hf:openai-community/gpt2."
        )
    try:
        import transformers
    except ImportError:
        raise ShardfxError("hf: models need transformers. Install it: pip install transformers") from None
    with _blaming(f"reading the config of {name}"):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    chosen = DTYPES[dtype] if dtype else torch.float32 if with_values else config.dtype or torch.float32
    with torch.device("cpu" if with_values else "meta"), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        kind = _model_class(transformers, config)
        with _blaming(f"building {kind.__name__}"):
            model = kind._from_config(config, dtype=chosen).train()
        return LoadedModel(model, _example(model, transformers.utils.find_labels(kind), batch, seq))


def _model_class(transformers: Any, config: Any) -> Any:
    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    tasks = [getattr(transformers, f"MODEL_FOR_{task}_MAPPING").get(type(config), None) for task in _TASKS]
    for kind in named + tasks:
        if isinstance(kind, type) and transformers.utils.find_labels(kind):
            return kind
    raise ShardfxError(
        f"transformers has no {config.model_type} model that gives a loss. "
        "Build the model, an example and a loss in a function, and pass FILE.py:FUNCTION."
    )


def _example(model: Any, labels: list[str], batch: int, seq: int | None) -> dict[str, torch.Tensor]:
    config, main, task = model.config.get_text_config(), model.main_input_name, type(model).__name__

    def tokens() -> torch.Tensor:
        if seq is None:
            raise ShardfxError(f"{task} needs --seq, the tokens in a row.")
        return torch.randint(config.vocab_size, (batch, seq))

    if main == "input_ids":
        example = {main: tokens()}
    elif main == "pixel_values" and hasattr(config, "num_channels"):
        size = getattr(config, "image_size", 224)
        sides = (size, size) if isinstance(size, int) else size
        example = {main: torch.randn(batch, config.num_channels, *sides, dtype=model.dtype)}
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        frames = 2 * config.max_source_positions
        example = {main: torch.randn(batch, config.num_mel_bins, frames, dtype=model.dtype)}
    else:
        raise ShardfxError(f"cannot make up {main} for {task}. Give an example through FILE.py:FUNCTION.")
    for label in labels:
        if label != "labels":  # an answer's positions, or whether a sentence follows
            example[label] = torch.randint(2, (batch,))
        elif task.endswith("Classification"):
            shape = example[main].shape if task.endswith("TokenClassification") else (batch,)
            example[label] = torch.randint(model.config.num_labels, shape)
        else:
            example[label] = tokens()
    return example
