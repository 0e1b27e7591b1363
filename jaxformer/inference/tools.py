"""A model that calls the user's Python functions, a bounded number of times, and then answers."""

import dataclasses
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxformer.core.errors import UserError, from_extra
from jaxformer.inference.generate import prepared
from jaxformer.inference.generation import generate_from_ids, with_defaults
from jaxformer.inference.loading import PathLike
from jaxformer.inference.model import LoadedModel
from jaxformer.inference.prompts import as_chat, conversation, date_used, prompt_ids

MAX_RESULT = 2000  # Characters of a tool's result that the model is shown.
USUAL_NEW_TOKENS = 200


def use_tools(
    model: PathLike | LoadedModel,
    prompt: str,
    tools: Sequence[Callable[..., Any]],
    *,
    max_calls: int = 4,
    min_calls: int = 0,
    overrides: Mapping[str, Any] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Each turn is a call or the answer. A tool runs only on arguments that fit its annotations.

    What a tool raises goes back to the model as its result. `settings` are those of `generate`.
    """
    if not prompt or not 0 <= min_calls <= max_calls:
        raise UserError("use_tools needs a prompt, and 0 <= min_calls <= max_calls.")
    if settings.keys() & {"schema", "regex", "stop"}:
        raise UserError("The tools decide what the model may generate, so use_tools takes no schema, regex or stop.")
    adapters, schemas, definitions = _described(tools)
    loaded, config = prepared(model, overrides, settings)
    options = [_object(tool={"const": name}, arguments=schema) for name, schema in schemas.items()]
    listing = "\n".join(
        f"- {tool.__name__}{inspect.signature(tool)}: {inspect.getdoc(tool) or ''}".rstrip(": ") for tool in tools
    )
    turns = [
        f'You have these tools:\n{listing}\nCall one with {{"tool": NAME, "arguments": {{...}}}}, or finish with'
        f' {{"answer": TEXT}}.\n\n{prompt}'
    ]
    calls: list[dict[str, Any]] = []
    while True:
        allowed = list(options) if len(calls) < max_calls else []
        if len(calls) >= min_calls:
            allowed.append(_object(answer={"type": "string"}))
        schema = json.dumps({"anyOf": allowed, "$defs": definitions})
        decode = dataclasses.replace(with_defaults(config.decode, USUAL_NEW_TOKENS), schema=schema)
        text = (
            as_chat(loaded, conversation(config.prompt.system, *turns), options=config.prompt.chat_options({}))
            if config.prompt.chat
            else "\n".join(turns) + "\n"
        )
        ids = prompt_ids(loaded, text)
        if calls and len(ids) >= loaded.context:  # The calls have happened, so they are reported.
            answer, reason = None, "context"
            break
        (output,) = generate_from_ids(loaded, [ids], decode, config.seed)
        if not output["valid"] or "answer" in output["value"]:
            answer = output.get("value", {}).get("answer")
            reason = output["stop_reason"] if answer is None else "answer" if len(calls) < max_calls else "max_calls"
            break
        calls.append(call := output["value"])
        try:
            call["result"] = adapters[call["tool"]].validate_python(call["arguments"])
        except Exception as error:  # Whatever the tool raises goes back to the model.
            call["error"] = f"{type(error).__name__}: {error}"
        turns += [output["text"], f"Result: {str(call.get('error', call.get('result')))[:MAX_RESULT]}"]
    return {
        "answer": answer,
        "stop_reason": reason,
        "calls": calls,
        "cost": loaded.meter.report(loaded.config, loaded.params),
    } | (date_used(loaded, config.prompt.date) if config.prompt.chat else {})


def _described(tools: Sequence[Callable[..., Any]]) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """By name: what calls each tool with checked arguments, and their schema. Then the types that those refer to."""
    pydantic = from_extra("pydantic", "constrained")
    names = [getattr(tool, "__name__", "") for tool in tools]
    if not names or len(set(names)) < len(names) or not all(name.isidentifier() for name in names):
        raise UserError(f"Tools are functions, each with a name of its own, but these are called {names}.")
    for tool in tools:
        for name, each in inspect.signature(tool).parameters.items():
            if each.annotation is each.empty or each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                raise UserError(f"The argument {name} of the tool {tool.__name__} needs a type and a plain name.")
    try:
        adapters = {tool.__name__: pydantic.TypeAdapter(tool) for tool in tools}
        schemas, shared = pydantic.TypeAdapter.json_schemas([(k, "validation", v) for k, v in adapters.items()])
    except pydantic.PydanticUserError as error:
        raise UserError(f"A tool's arguments must be of types that JSON can hold: {error.message}") from None
    return adapters, {name: schema for (name, _), schema in schemas.items()}, shared.get("$defs", {})


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
