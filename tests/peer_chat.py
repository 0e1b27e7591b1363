"""Chat templates in transformers. See peer.py."""

from datetime import datetime
from unittest import mock

import transformers
from transformers.utils import chat_template_utils


def save(source, folder, template):
    """The tokenizer with this template, or these by name, as transformers saves them."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)


def chat_ids(folder, calls, date):
    """The ids for each (messages, arguments of apply_chat_template) on that day, or None if it is refused."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def ids(messages, arguments):
        try:
            return tokenizer.apply_chat_template(messages, return_dict=False, **arguments)
        except chat_template_utils.jinja2.TemplateError:
            return None

    with mock.patch.object(chat_template_utils, "datetime", mock.Mock(now=lambda: datetime.fromisoformat(date))):
        return [ids(*call) for call in calls]
