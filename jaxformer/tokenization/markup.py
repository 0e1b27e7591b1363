"""The tokens around an image in a prompt, and those that open a transcript."""

import re

from jaxformer.core.errors import UserError, suggestion
from jaxformer.tokenization.templates import Messages, rendered
from jaxformer.tokenization.tokenizer import IMAGE, Tokenizer

DESCRIBE = "Describe this image in one sentence."  # What a model that chats is asked, if there is no question.
NO_TIMESTAMPS = "<|notimestamps|>"
_FENCE = "<fake_token_around_image>"


def image_prompt(
    tokenizer: Tokenizer,
    question: str,
    grid: tuple[int, int],
    tile_tokens: int,
    marker: int | None,
    system: Messages = (),
) -> list[int]:
    """Ids with IMAGE in the place of each of the image's tokens. `marker` is the chat template's id for an image."""
    image = [IMAGE] * tile_tokens * (grid[0] * grid[1] + 1)
    if not tokenizer.chat_template:
        if system:
            raise UserError("This model has no chat template, so it takes no system message.")
        asked = tokenizer.encode(f"{question}\n").tolist() if question else []
        return [*tokenizer.template(False).before, *image, *asked]
    question = question or DESCRIBE
    if marker is None:
        text = rendered(tokenizer, [*system, {"role": "user", "content": question}], True)
        return image + tokenizer.encode_marked(text).tolist()
    spelt, content = tokenizer.show([marker]), [{"type": "image"}, {"type": "text", "text": question}]
    text = rendered(tokenizer, [*system, {"role": "user", "content": content}], True)
    if text.count(spelt) != 1:
        raise UserError(f"The chat template must write {spelt} once for an image, and it writes {text[:80]!r}.")
    rows = [
        "".join(f"{_FENCE}<row_{row + 1}_col_{column + 1}>{spelt * tile_tokens}" for column in range(grid[1])) + "\n"
        for row in range(grid[0])
    ]
    tiles = "".join(rows) + ("\n" if rows else "") + f"{_FENCE}<global-img>{spelt * tile_tokens}{_FENCE}"
    return [IMAGE if id_ == marker else id_ for id_ in tokenizer.encode_marked(text.replace(spelt, tiles)).tolist()]


def languages(tokenizer: Tokenizer) -> dict[str, int]:
    """Whisper's tokens, by their codes."""
    return {name[2:-2]: id_ for name, id_ in tokenizer.specials.items() if re.fullmatch(r"<\|[a-z]{2,3}\|>", name)}


def language_code(language: str) -> str:
    """Without its region: en for en-GB."""
    return re.split("[-_]", language.strip().casefold())[0]


def opening(tokenizer: Tokenizer, multilingual: bool, language: str | None, translates: bool) -> list[list[int]]:
    """Whisper's forced prefix: the ids allowed at each step before the first word. With no language, any is allowed."""
    specials, known = tokenizer.specials, languages(tokenizer)
    last = [[specials[NO_TIMESTAMPS]]] if NO_TIMESTAMPS in specials else []
    if not multilingual:
        if translates or (language or "en").casefold() != "en":
            raise UserError("This model has no tokens for a language or a task, so it cannot be given one.")
        return last
    task = "<|translate|>" if translates else "<|transcribe|>"
    if not known or task not in specials:
        raise UserError("model.speech.multilingual needs Whisper's tokenizer, with its tokens for languages and tasks.")
    code = language and language_code(language)
    if code and code not in known:
        raise UserError(f"{language!r} is no language's code.{suggestion(code, known)} Choose from {', '.join(known)}.")
    return [[known[code]] if code else list(known.values()), [specials[task]], *last]
