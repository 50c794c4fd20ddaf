"""Blueprints: files that say how a kind of task is scored and searched."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from evolve import config_types, toml_files
from evolve.toml_files import Registry

Evaluator = Literal["speed", "memory", "simplicity", "tests", "examples"]
METRICS: dict[Evaluator, str] = {
    "speed": "speedup",
    "memory": "leanness",
    "simplicity": "simplicity",
    "tests": "passing",
    "examples": "accuracy",
}
_SETTINGS = {"goal", "strategy", "strategy_config", "prompts", "min_gain", "target_score"}
_Weight = Annotated[float, config_types.Number, Field(gt=0, le=1e6)]


def _check_strategy_option(key: str) -> str:
    if key in Blueprint.model_fields:
        raise ValueError("it is a key of the blueprint itself")
    return key


class PhaseSpec(toml_files.TomlTable):
    """One phase of a blueprint's search. A blueprint's file lists its phases under the key `stages`."""

    name: config_types.Text
    share: _Weight = 1
    """The phase's part of the run's budget, in proportion to the other phases' shares."""
    model: config_types.Text | None = None
    steps: config_types.Kinds | None = None
    instructions: str = ""


class Blueprint(toml_files.TomlTable):
    """Says how a kind of task is scored and searched.

    It holds nothing that could widen a sandbox or decide where a key is sent.
    """

    description: str = ""
    goal: config_types.Text
    evaluators: Annotated[dict[Evaluator, _Weight], Field(min_length=1)]
    min_gain: config_types.Share | None = None
    target_score: Annotated[float, config_types.Number, Field(allow_inf_nan=False)] | None = None
    strategy: Annotated[str, config_types.one_of(*config_types.STRATEGIES)] | None = None
    strategy_config: dict[Annotated[str, AfterValidator(_check_strategy_option)], Any] | None = None
    instructions: str = ""
    prompts: dict[config_types.Kind, config_types.Text] | None = None
    stages: list[PhaseSpec] = Field(default=[], max_length=100)

    @model_validator(mode="after")
    def _check_consistency(self) -> "Blueprint":
        if "examples" in self.evaluators and len(self.evaluators) > 1:
            raise ValueError("the evaluator `examples` scores a text, so it goes with no other")
        if "tests" in self.evaluators and {"speed", "memory"} & self.evaluators.keys():
            raise ValueError("`speed` and `memory` need the behaviour to stay, and `tests` needs it to change")
        if len({phase.name for phase in self.stages}) < len(self.stages):
            raise ValueError("two phases have one name")
        return self

    @property
    def metric(self) -> str:
        """The metric that ranks programs."""
        return METRICS[next(iter(self.evaluators))] if len(self.evaluators) == 1 else "fitness"

    @property
    def keeps_behaviour(self) -> bool:
        """Whether a candidate must behave like the original."""
        return not {"tests", "examples"} & self.evaluators.keys()

    @property
    def scores_a_prompt(self) -> bool:
        """Whether the target is a prompt rather than a function."""
        return "examples" in self.evaluators

    @property
    def settings(self) -> dict[str, Any]:
        """The run settings that the blueprint gives."""
        return self.model_dump(include=_SETTINGS, exclude_none=True)


REGISTRY = Registry(noun="blueprint", command="blueprint", model=Blueprint, folder=Path(__file__).parent)
