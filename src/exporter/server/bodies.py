"""The requests that the server takes. What is not named here is refused, unless it is null."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

# Options that are not supported, with the value at which they ask for nothing.
NEUTRAL = {
    **{"n": 1, "best_of": 1, "presence_penalty": 0, "frequency_penalty": 0, "min_p": 0, "logit_bias": {}},
    **{"logprobs": False, "top_logprobs": 0, "echo": False, "suffix": "", "parallel_tool_calls": True},
    **{"store": False, "service_tier": "auto", "modalities": ["text"], "stop_token_ids": []},
    **{"include_obfuscation": False, "continuous_usage_stats": False},
}
LABELS = {"user", "metadata", "safety_identifier", "prompt_cache_key"}  # no effect on a reply

Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Data(BaseModel):
    """Clients send messages back with fields of their own, so unknown ones are let through."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class Options(Data):
    @model_validator(mode="before")
    @classmethod
    def _known(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = {name: value for name, value in values.items() if value is not None and name not in LABELS}
        for name in values.keys() - {field.alias or name for name, field in cls.model_fields.items()}:
            if (
                name not in NEUTRAL
                or values[name] != NEUTRAL[name]
                or (name == "logprobs" and values[name] is not False)
            ):
                raise ValueError(f"{name} is not supported; leave it out")
        return values


class StreamOptions(Options):
    include_usage: bool = False


class Schema(Options):
    schema_: dict[str, JsonValue] = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True


class Format(Options):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None


class Body(Options):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    repetition_penalty: float | None = Field(None, ge=0.1, le=10)
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: Format = Format()


class Completion(Body):
    prompt: Any  # orders.py checks it: pydantic would report each wrong item of a long list


class Part(Data):
    type: Literal["text"]
    text: str


class Function(Data):
    name: str
    arguments: str | dict[str, Any]


class Call(Data):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Function


class Message(Data):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], Field(fail_fast=True)] | str | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[Call], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


class Chat(Body):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[dict[str, Any]] = Field([], fail_fast=True)  # as sent, since the order of keys shows in the prompt
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: dict[str, Any] = {}
