"""A record as a prompt to complete. Online training and the task `reward` both make their prompts here."""

from typing import Any

from jaxformer.core.errors import UserError
from jaxformer.data.messages import WHOLE
from jaxformer.data.prompt_templates import compiled_template
from jaxformer.data.records import Record, Role, plain_name
from jaxformer.data.tokens import checked_ids
from jaxformer.data.vocabulary import Needed
from jaxformer.objectives.conversations import BESIDE_PROMPT, PROMPT
from jaxformer.objectives.pieces import present
from jaxformer.tokenization.chat import generation_prompt
from jaxformer.tokenization.tokenizer import Tokenizer

ANSWERS = Role(
    "answers",
    ("answer", "answers", "solution", "ground_truth", "target", "response", "output", "completion"),
    "any",
    required=False,
)
_PROMPT = PROMPT._replace(usual=(*PROMPT.usual, "problem"))
OF_PROMPTS = (_PROMPT, *BESIDE_PROMPT, ANSWERS, Role(WHOLE, ("*",), "record", required=False))


def prompt_ids(tokenizer: Tokenizer, record: Record, settings: Any) -> list[int]:
    """`settings` are the fields under `prompt`."""
    (*earlier, last), text = record["messages"], _request(record, settings)
    if settings.chat:
        if not tokenizer.chat_template:
            raise UserError("the model has no chat template. Give it plain prompts, with prompt.chat=False.")
        if settings.system and not any(each["role"] == "system" for each in earlier):
            earlier = [{"role": "system", "content": settings.system}, *earlier]
        options = settings.chat_options({"chat_template_kwargs": record.get("variables")})
        marked = generation_prompt(tokenizer, [*earlier, last | {"content": text}], options)
        return tokenizer.encode_marked(marked).tolist()
    if record.get("variables") or any(each["role"] != "system" for each in earlier):
        raise UserError("it has several turns, tools or documents, which only a chat can hold. Set prompt.chat=True.")
    text = "\n\n".join([*(each["content"] for each in earlier), text])
    ids = checked_ids(tokenizer.encode(text), tokenizer.vocab_size, "its prompt").tolist()
    return [*tokenizer.template(False).before, *ids] or present(tokenizer.bos) or [0]


def needed_texts(settings: Any) -> Needed:
    """What a tokenizer must be able to spell: the answers, and what the fields under `prompt` add to a prompt."""

    def texts(record: Record) -> list[str]:
        request = _request(record, settings) if settings.template or settings.instruction else None
        return [text for text in (*record["answers"], request, settings.system) if text]

    return Needed(texts, [settings.template, settings.instruction, settings.system])


def check_template(config: Any) -> None:
    column = config.data.fields.answers
    answers = {plain_name(name) for name in ([column.partition(".")[0]] if column else ANSWERS.usual)}
    for name in compiled_template(config.prompt.template or "")[1]:
        if plain_name(name) in answers:
            raise UserError(f"prompt.template shows {name}, which is the answer.")


def _request(record: Record, settings: Any) -> str:
    text = _rendered(settings.template, record) if settings.template else record["messages"][-1].get("content")
    return settings.instruction.replace("\\n", "\n") + f"\n\n{text}" if settings.instruction else text


def _rendered(template: str, record: Record) -> str:
    compiled, names = compiled_template(template)
    columns = {plain_name(name): value for name, value in record[WHOLE].items()}
    variables = {name: columns[plain_name(name)] for name in names if plain_name(name) in columns}
    try:
        return compiled.render(variables | {"prompt": record["prompt"]})
    except Exception as error:  # An expression of the user's.
        raise UserError(f"prompt.template fails: {error}.") from None
