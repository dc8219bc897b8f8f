"""Resolves the options `--tagger` and `--tag`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from asctool.errors import UsageError
from asctool.features.views.embeddings.onnx_embedder import is_tflite
from asctool.files.model import Model, find_single_model_file
from asctool.files.sources import PathLike
from asctool.files.tables.tags import match_tags
from asctool.files.tables.terminal import OTHER_CLASS
from asctool.inference.runtime import ModelHandle
from asctool.inference.tagging.base import Tagger
from asctool.inference.tagging.model import ModelTagger, find_tag_output
from asctool.pretrained import BUILTIN_MODEL, BUNDLED_MODEL_PATHS

_YAMNET = "yamnet"


def load_tagger(
    tagger: PathLike = BUILTIN_MODEL, tags: str | Iterable[str] = (), device: str = "cpu", on_cluster: bool = False
) -> Tagger:
    """Load `builtin`, `yamnet`, YAMNet's TFLite file, or a model with the output `tags`.

    If `tags` is not empty, only those tags get a score column. With `on_cluster`, this process needs no GPU.
    """
    name = os.fspath(tagger)
    result: Tagger
    if name == _YAMNET or is_tflite(name):
        from asctool.inference.tagging.yamnet import YamnetTagger  # onnx is slow to import

        result = YamnetTagger.load(name, None if name == _YAMNET else Path(name).absolute(), device, on_cluster)
    elif name in BUNDLED_MODEL_PATHS or os.path.exists(name):
        handle = ModelHandle.from_path(find_single_model_file(name), device)
        result = ModelTagger.from_handle(name, handle, handle.validate(on_cluster).settings)
    else:
        raise UsageError(f"--tagger {name!r} is unknown; pass {BUILTIN_MODEL}, {_YAMNET} or the path of a model")
    remedy = f", or pass --tagger {_YAMNET} for 521 tags" if isinstance(result, ModelTagger) else ""
    return replace(result, column_tags=tuple(match_tags(tags, result.tags, name, remedy)) or result.column_tags)


def find_free_tagger(handles: Sequence[ModelHandle], models: Sequence[Model]) -> Tagger | None:
    """Return the tagger that needs no additional pass, if `models` is one model with tags and the class `other`."""
    settings = models[0].settings
    if len(models) > 1 or OTHER_CLASS not in settings.classes or not find_tag_output(settings):
        return None
    return ModelTagger.from_handle(handles[0].path, handles[0], settings)
