"""Turns a conversation into the tokens that a model was trained on, with its tokenizer's chat template."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mil2onnx.errors import Mil2OnnxError, warn
from mil2onnx.tasks.chat import sandbox
from mil2onnx.tasks.chat.messages import Message
from mil2onnx.tasks.tokenizers import Tokenizer

_TOKEN_ROLES = ("bos", "eos", "unk", "pad", "sep", "cls", "mask")
_BREAK = "\ufdd0"  # Unicode keeps this code for a program's own use.
_PROBE = "mil2onnx-reply"


class Prompts:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._template = tokenizer, _template_of(tokenizer)
        self.has_template = self._template is not None
        added = tokenizer.backend.get_added_tokens_decoder()
        self._special = {token.content: index for index, token in added.items() if token.special}
        longest_first = sorted(self._special, key=len, reverse=True)
        self._any_special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self.end_tokens = {*tokenizer.files.special_ids("eos"), *self._end_of_turn()}
        if not self.has_template:
            warn("the tokenizer has no chat template, so the model continues the text and does not answer it")

    def tokens(self, messages: Sequence[Message]) -> list[int]:
        """The conversation so far, and what starts the assistant's turn."""
        # A message that spells a special token must not end its turn, so each such spelling is broken up.
        defused = [{**each, "content": self._any_special.sub(_broken, each["content"])} for each in messages]
        if not self.has_template:
            text = "".join(each["content"] for each in defused)
        else:
            text = self._rendered(defused, add_generation_prompt=True)
        first, *rest = text.split(_BREAK)
        tokens = self._tokenizer.encode(first, add_special_tokens=not self.has_template)
        for piece in rest:
            tokens += self._tokenizer.encode(piece, add_special_tokens=False)
        return tokens

    def _rendered(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        named = {f"{role}_token": self._tokenizer.files.special_token(role) for role in _TOKEN_ROLES}
        variables: dict[str, Any] = {name: token for name, token in named.items() if token is not None}
        variables.update(
            messages=messages, tools=None, documents=None, add_generation_prompt=add_generation_prompt
        )
        return sandbox.render(self._template or "", variables)

    def _end_of_turn(self) -> list[int]:
        """The special token that the template puts after a reply, which a folder may not list as an end."""
        if self.has_template:
            turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _PROBE}]
            with suppress(sandbox.TemplateRefusalError):
                after = self._rendered(turns, add_generation_prompt=False).partition(_PROBE)[2]
                if found := self._any_special.match(after.lstrip()):
                    return [self._special[found[0]]]
        return []


def _broken(found: re.Match[str]) -> str:
    return found[0][0] + _BREAK + found[0][1:]


def _template_of(tokenizer: Tokenizer) -> str | None:
    files = tokenizer.files
    if (content := files.files.get("chat_template.jinja")) is not None:
        return content.decode("utf-8-sig", errors="replace")
    template = files.config.get("chat_template")
    if isinstance(template, list):  # Several, each with a name.
        named = (each for each in template if isinstance(each, dict) and each.get("name") == "default")
        template = next(named, {}).get("template", template)
    if not isinstance(template, str | None):
        raise Mil2OnnxError(f"the tokenizer in {files.origin} has no default chat template that is text")
    return template
