"""What `shoal check` does with a model of one of Hugging Face's libraries."""

from importlib.util import find_spec
from pathlib import Path
from typing import cast

import psutil

from shoal_cluster.backends.base import ModelContext
from shoal_cluster.backends.loading import context_for_check
from shoal_cluster.backends.transformers.tasks import (
    TASKS,
    WEIGHTS,
    folder_of,
    is_trusted,
    named_task,
    precision_of,
    read_json,
    require_outputs,
    task_of,
)
from shoal_cluster.config.document import Problem
from shoal_cluster.repository.listing import is_url
from shoal_cluster.repository.revision import Revision


def check_revision(revision: Revision) -> list[str]:
    """Downloads nothing, so it reads the model's own files only if they are on this machine."""
    context = context_for_check(revision)
    with revision.document.blamed():
        named_task(context)
        precision_of(context)
        context.switch("truncate")
        context.whole_number("max_tokens")
        source = context.parameters.get("model", "").strip()
        if not (source.startswith(("/", ".", "~")) if source else not is_url(revision.location)):
            return []
        task = task_of(folder := folder_of(context), context)
        sizes = TASKS[task] | ({"embedding": _stated_width(folder)} if task == "embedding" else {})
        require_outputs(config := revision.parsed_config(), sizes)
        if reason := _why_not_opened(folder, context):
            return [revision.document.describe(Problem((), f"its weights are not checked, because {reason}"))]
        from shoal_cluster.backends.transformers.backend import try_opening  # It takes seconds.

        try_opening(config, task, folder, context)
    return []


def _why_not_opened(folder: Path, context: ModelContext) -> str:
    if is_trusted(context.parameters):
        return "opening it may run its own code"
    if not find_spec("sentence_transformers"):
        return "this machine lacks the extra shoal[transformers]"
    size_bytes = max(sum(path.stat().st_size for path in folder.rglob(pattern)) for pattern in WEIGHTS)
    return "they may not fit in this machine's memory" if 3 * size_bytes > psutil.virtual_memory().available else ""


def _stated_width(folder: Path) -> int | None:
    """Returns an embedding's width if the library's config files state it."""
    if read_json(folder / "config_sentence_transformers.json").get("truncate_dim"):
        return None
    if not (folder / "modules.json").exists():
        return cast(int | None, read_json(folder / "config.json").get("hidden_size"))
    modules = sorted(path for path in folder.glob("[0-9]_*") if not path.name.endswith("_Normalize"))
    last = read_json(modules[-1] / "config.json") if modules else {}
    modes = last.get("pooling_mode") or [name for name in last if name.startswith("pooling_mode_") and last[name]]
    each = last.get("embedding_dimension") or last.get("word_embedding_dimension") or 0
    return last.get("out_features") or each * (len(modes) if isinstance(modes, list) else 1) or None
