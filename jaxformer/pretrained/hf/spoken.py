"""The language and the task that a Whisper was saved with. transformers takes each in several spellings."""

from jaxformer.pretrained.hf.keys import GENERATION, HfConfig, unsupported

_NAMES = """
afrikaans:af albanian:sq amharic:am arabic:ar armenian:hy assamese:as azerbaijani:az bashkir:ba basque:eu belarusian:be
bengali:bn bosnian:bs breton:br bulgarian:bg burmese:my cantonese:yue castilian:es catalan:ca chinese:zh croatian:hr
czech:cs danish:da dutch:nl english:en estonian:et faroese:fo finnish:fi flemish:nl french:fr galician:gl georgian:ka
german:de greek:el gujarati:gu haitian:ht haitian_creole:ht hausa:ha hawaiian:haw hebrew:he hindi:hi hungarian:hu
icelandic:is indonesian:id italian:it japanese:ja javanese:jw kannada:kn kazakh:kk khmer:km korean:ko lao:lo latin:la
latvian:lv letzeburgesch:lb lingala:ln lithuanian:lt luxembourgish:lb macedonian:mk malagasy:mg malay:ms malayalam:ml
maltese:mt mandarin:zh maori:mi marathi:mr moldavian:ro moldovan:ro mongolian:mn myanmar:my nepali:ne norwegian:no
nynorsk:nn occitan:oc panjabi:pa pashto:ps persian:fa polish:pl portuguese:pt punjabi:pa pushto:ps romanian:ro
russian:ru sanskrit:sa serbian:sr shona:sn sindhi:sd sinhala:si sinhalese:si slovak:sk slovenian:sl somali:so spanish:es
sundanese:su swahili:sw swedish:sv tagalog:tl tajik:tg tamil:ta tatar:tt telugu:te thai:th tibetan:bo turkish:tr
turkmen:tk ukrainian:uk urdu:ur uzbek:uz valencian:ca vietnamese:vi welsh:cy yiddish:yi yoruba:yo
"""
_CODES = {name.replace("_", " "): code for name, _, code in (each.partition(":") for each in _NAMES.split())}


def read_spoken(hf_config: HfConfig) -> tuple[str | None, bool]:
    """The language's code, and whether the model translates."""
    generation = hf_config[GENERATION]
    language, task = generation.get("language"), generation.get("task")
    if language is None and task is None:  # Older recipes force the tokens themselves.
        forced = generation.get("forced_decoder_ids")
        ids = [id_ for _, id_ in (hf_config.get("forced_decoder_ids") if forced is None else forced) or ()]
        language, task = (
            next((name for name, id_ in (generation.get(table) or {}).items() if id_ in ids), None)
            for table in ("lang_to_id", "task_to_id")
        )
    if task not in (None, "transcribe", "translate"):
        raise unsupported("task", task, "transcribe", "translate", file=GENERATION)
    if language is None:
        return None, task == "translate"
    name = str(language).casefold()
    if not name.startswith("<|") and name not in (*_CODES, *_CODES.values()):
        raise unsupported("language", language, file=GENERATION)
    return _CODES.get(name, name.strip("<|>")), task == "translate"
