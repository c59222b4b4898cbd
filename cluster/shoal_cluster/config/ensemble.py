"""Reads and validates the steps of an ensemble."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from shoal_cluster.config.document import Problem
from shoal_cluster.config.spec import ModelSpec, TensorSpec
from shoal_cluster.core.tensors import Shape, show_shape
from shoal_protos.model_config_pb2 import ModelConfig

_STEP = ("ensemble_scheduling", "step")


@dataclass(frozen=True, eq=False)
class EnsembleStep:
    """One call to a model within an ensemble."""

    position: int
    model: str
    version: str
    inputs: dict[str, str]
    """This and `outputs` map the model's name for a tensor to the ensemble's name for it."""
    outputs: dict[str, str]


def steps_of(config: ModelConfig) -> list[EnsembleStep]:
    return [
        EnsembleStep(
            n,
            s.model_name,
            "" if s.model_version == -1 else str(s.model_version),
            dict(s.input_map),
            dict(s.output_map),
        )
        for n, s in enumerate(config.ensemble_scheduling.step)
    ]


def upstream_steps(steps: list[EnsembleStep], tensors: Iterable[str]) -> list[EnsembleStep]:
    """Returns the steps that the tensors depend on, directly or through other steps."""
    wanted, found = set(tensors), set()
    while more := {step for step in steps if step not in found and wanted.intersection(step.outputs.values())}:
        found |= more
        wanted.update(name for step in more for name in step.inputs.values())
    return [step for step in steps if step in found]


def graph_problems(config: ModelConfig) -> Iterator[Problem]:
    if not config.HasField("ensemble_scheduling"):
        if config.platform == "ensemble":
            yield Problem(("platform",), "an ensemble needs ensemble_scheduling with its steps")
        return
    if config.platform != "ensemble" or config.backend:
        yield Problem(("ensemble_scheduling",), 'an ensemble needs platform: "ensemble" and no backend')
    for field, _ in config.ListFields():
        if field.name in ("instance_group", "optimization", "model_warmup"):
            yield Problem((field.name,), f"an ensemble has no instances, so no {field.name}; set it on its models")
    if not config.output:
        yield Problem(("ensemble_scheduling",), "an ensemble needs at least one output")

    steps, known = steps_of(config), {tensor.name for tensor in config.input}
    waiting, useful = list(steps), upstream_steps(steps, (tensor.name for tensor in config.output))
    while ready := [step for step in waiting if known.issuperset(step.inputs.values())]:
        for step in ready:
            waiting.remove(step)
            for name in step.outputs.values():
                if name in known:
                    yield Problem((*_STEP, step.position), f"tensor {name!r} has two producers; rename one")
                known.add(name)
    for step in steps:
        if step in waiting:
            missing = sorted(set(step.inputs.values()) - known)
            yield Problem(
                (*_STEP, step.position), f"step {step.model!r} can never run: nothing before it gives {missing}"
            )
        elif step not in useful:
            yield Problem((*_STEP, step.position), f"no output depends on step {step.model!r}; remove it")
    used = {name for step in steps for name in step.inputs.values()}
    for index, tensor in enumerate(config.input):
        if tensor.name not in used:
            yield Problem(("input", index), f"no step uses input {tensor.name!r}; map or remove it")
    for index, output in enumerate(config.output):
        if output.name not in known and not waiting:
            yield Problem(("output", index), f"no step produces output {output.name!r}; map or remove it")


def member_problems(ensemble: ModelSpec, find: Callable[[EnsembleStep], ModelSpec | None]) -> Iterator[Problem]:
    """Yields the conflicts between an ensemble and the configs of its steps' models."""
    steps, declared = steps_of(ensemble.config), ensemble.inputs | ensemble.outputs
    streaming = []
    for step in steps:
        path, member = (*_STEP, step.position), find(step)
        if member is None:
            yield Problem(path, f"model {step.model!r} has no version {step.version} loaded; use -1 for the latest")
            continue
        streaming += [step] * member.decoupled
        if 0 < member.max_batch_size < ensemble.max_batch_size:
            yield Problem(path, f"model {step.model!r} has a smaller max_batch_size than the ensemble; raise it")
        if unfed := [name for name, wanted in member.inputs.items() if not wanted.optional and name not in step.inputs]:
            yield Problem(path, f"model {step.model!r} also needs {unfed}; add them to the input_map")
        for mapping, tensors in ((step.inputs, member.inputs), (step.outputs, member.outputs)):
            for own, shared in mapping.items():
                if own not in tensors:
                    yield Problem(
                        path, f"model {step.model!r} has no tensor {own!r}; a map's key is one of {list(tensors)}"
                    )
                elif not _agree(mine := tensors[own], other := declared.setdefault(shared, tensors[own])):
                    yield Problem(
                        path,
                        f"tensor {shared!r} is {other.datatype}{show_shape(other.shape)} elsewhere, but "
                        f"{mine.datatype}{show_shape(mine.shape)} in model {step.model!r}; make them agree",
                    )
    upstream = {step: upstream_steps(steps, step.outputs.values()) for step in streaming}
    if any(a not in upstream[b] and b not in upstream[a] for a in streaming for b in streaming):
        yield Problem(_STEP, "two decoupled steps run side by side, and their responses cannot be paired; chain them")


def _agree(a: TensorSpec, b: TensorSpec) -> bool:
    pairs = ((a.shape, b.shape), ((1, *a.shape), b.shape), (a.shape, (1, *b.shape)))
    return a.datatype == b.datatype and any(_overlap(*pair) for pair in pairs)


def _overlap(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(x == y or -1 in (x, y) for x, y in zip(a, b, strict=True))
