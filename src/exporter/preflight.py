"""Every refusal that needs only the options and config.json, all at once."""

from typing import Any

from mobius.components.errors import Problem, Refused, refuse_any
from mobius.components.rope import Rope
from mobius.exporter.options import Options
from mobius.tasks import TASKS
from mobius.tasks.config import DecoderConfig
from mobius.tasks.positions import with_yarn
from mobius.tasks.raw import RawConfig
from mobius.tasks.task import Task


def preflight(
    values: dict[str, Any], options: Options, known: list[Problem], prequantized: bool = False
) -> DecoderConfig:
    """The parsed config, or `Refused` with the `known` problems and all those found here."""
    problems = [*options.problems(prequantized), *known]
    task = TASKS.get(str(values.get("model_type")))
    if task is None:
        raise Refused(*problems, _no_task(values))
    values = task.text_values(values)
    config, raw = _parse(task, values)
    if options.yarn and options.yarn > 1 and not raw.problems:
        if type(config.positions.rope) is Rope:
            config, raw = _parse(task, with_yarn(values, options.yarn, task.yarn_base(config.positions.max_length)))
        else:
            problems.append(Problem("config.json already scales RoPE, so --yarn would replace that.", "Drop --yarn."))
    problems += raw.problems
    if raw.sizes_known:
        problems += task.eligibility(config, options.target(config.positions.default_length))
    refuse_any(problems)
    return config


def _parse(task: Task, values: dict[str, Any]) -> tuple[DecoderConfig, RawConfig]:
    given = {key: value for key, value in values.items() if value is not None or key not in task.defaults}
    raw = RawConfig({**task.defaults, **given}, "text_config." if task.nested else "")
    return task.parse(raw), raw


def _no_task(values: dict[str, Any]) -> Problem:
    kind = values.get("model_type")
    cause = f"There is no task for model_type {kind!r}." if kind else "config.json has no model_type."
    if "vision_config" in values:
        cause = f"model_type {kind!r} is a vision model; mobius exports text models."
    elif "index_topk" in values:
        cause = f"model_type {kind!r} has a sparse attention indexer, which cannot be exported."
    return Problem(cause, f"Export a model of one of these types: {', '.join(TASKS)}.")
