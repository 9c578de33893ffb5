"""`Chat`: a conversation with a language model."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from mil2onnx.arguments import checked
from mil2onnx.closing import Closable
from mil2onnx.errors import Mil2OnnxError, system_errors
from mil2onnx.keywords import ChatKeywords, ReplyKeywords
from mil2onnx.options import PathLike, Progress, ReplyOptions
from mil2onnx.tasks.chat import opening, sampling
from mil2onnx.tasks.chat.messages import Message, checked_messages, first_messages
from mil2onnx.tasks.chat.pieces import Pieces
from mil2onnx.tasks.chat.prompts import Prompts
from mil2onnx.tasks.chat.scores import BestLogits
from mil2onnx.tasks.parts import require_for_all_parts


@dataclass
class Reply:
    text: str = ""
    finish_reason: str = "interrupted"  # Or, once it is over, "end", "max_tokens" or "context".
    prompt_tokens: int = 0  # Of the whole conversation before it.
    reply_tokens: int = 0


class Chat(Closable):
    """A conversation with a stateful decoder or a folder of chunks, which keeps its KV cache between turns.

    It takes `Session`'s options, and the defaults for each reply's. `messages` is the conversation so far,
    and may be edited: only what has changed is computed again. It serves one thread at a time.
    """

    @checked
    def __init__(
        self,
        model: PathLike,
        ep: str = "auto",
        *,
        messages: Sequence[Mapping[str, Any]] | PathLike = (),
        system: str | None = None,
        progress: Progress | None = None,
        **options: Unpack[ChatKeywords],
    ) -> None:
        given = {name: value for name, value in options.items() if value is not None}
        require_for_all_parts(given, "chat")
        self._defaults = {name: given.pop(name) for name, _, _ in ReplyOptions.rows() if name in given}
        self._random = np.random.default_rng(ReplyOptions.from_keywords(self._defaults).seed)
        self.last_reply: Reply | None = None
        with system_errors(), ExitStack() as sessions:
            self.messages: list[Message] = first_messages(messages, system)
            layout = opening.find_language_model(model)
            self._tokenizer = layout.tokenizer(options.get("tokenizer"))
            self._prompts = Prompts(self._tokenizer)
            given.pop("tokenizer", None)
            self._decoder = opening.open_decoder(layout, ep, {**given, "progress": progress}, sessions)
            opening.require_match(self._decoder, self._tokenizer)
            self._sessions = sessions.pop_all()
        self._vocabulary = self._tokenizer.files.size
        self._longest_token = max(map(len, self._tokenizer.files.ids))

    def close(self) -> None:
        """Frees the model's memory and files."""
        self._sessions.close()

    @property
    def context(self) -> int:
        """How many tokens the model holds, for the conversation and the reply together."""
        return self._decoder.context

    @checked
    def reply(self, prompt: str | None = None, **options: Unpack[ReplyKeywords]) -> Reply:
        """Answers a prompt, or with none the `messages`, and adds the turn to them."""
        for _ in self.stream(prompt, **options):
            pass
        assert self.last_reply is not None
        return self.last_reply

    @checked
    def stream(self, prompt: str | None = None, **options: Unpack[ReplyKeywords]) -> Iterator[str]:
        """Gives a reply's text piece by piece. `messages` and `last_reply` keep up, so it may be left off."""
        given = {name: value for name, value in options.items() if value is not None}
        chosen = self._with_defaults(given)
        asked = [] if prompt is None else [{"role": "user", "content": prompt}]
        with system_errors():
            text = self._prompt_tokens(checked_messages(self.messages) + asked)
        random = np.random.default_rng(chosen.seed) if "seed" in given else self._random
        self.last_reply = Reply(prompt_tokens=len(text))
        return self._recorded(self._pieces(text, chosen, random, self.last_reply), asked, self.last_reply)

    def _with_defaults(self, given: Mapping[str, Any]) -> ReplyOptions:
        options = ReplyOptions.from_keywords({**self._defaults, **given})
        if not isinstance(self._decoder.logits, BestLogits):
            settings = self._tokenizer.files.settings.get("generation_config.json", {})
            return sampling.with_model_defaults(options, settings)
        if sampling.with_model_defaults(options, {}).temperature or options.repetition_penalty not in (
            None,
            1,
        ):
            raise Mil2OnnxError("the model gives only its best tokens, so it takes only `temperature=0`")
        return options

    def _prompt_tokens(self, messages: list[Message]) -> list[int]:
        if not messages:
            raise Mil2OnnxError("there is nothing to answer: give a prompt, or `messages`")
        full = f"the context is full: the model holds {self.context:,} tokens, and the conversation has"
        # Tokenizing a text that cannot fit would only take long.
        if (length := sum(len(each["content"]) for each in messages)) > self.context * self._longest_token:
            raise Mil2OnnxError(f"{full} {length:,} characters")
        text = self._prompts.tokens(messages)
        if len(text) > self.context:
            raise Mil2OnnxError(f"{full} {len(text):,}")
        if not text:
            raise Mil2OnnxError("there is nothing to answer: the conversation has no tokens")
        return text

    def _pieces(
        self, text: list[int], options: ReplyOptions, random: np.random.Generator, reply: Reply
    ) -> Iterator[str]:
        pieces = Pieces(self._tokenizer, [] if self._prompts.has_template else text[-4:])
        while reply.reply_tokens != options.max_tokens and len(text) <= self.context:
            scores = self._decoder.scores(text)[: self._vocabulary]  # A table may have spare rows.
            token = sampling.choose(scores, text, options, random)
            if token in self._prompts.end_tokens:
                reply.finish_reason = "end"
                break
            text.append(token)
            reply.reply_tokens += 1
            yield pieces.add(token)
        else:
            reply.finish_reason = "max_tokens" if reply.reply_tokens == options.max_tokens else "context"
        yield pieces.rest()

    def _recorded(self, pieces: Iterator[str], asked: list[Message], reply: Reply) -> Iterator[str]:
        """A turn that fails or is stopped before its first token leaves `messages` as they were."""
        answer = {"role": "assistant", "content": ""}
        for index, piece in enumerate(pieces):
            if index == 0:
                self.messages += [*asked, answer]
            reply.text = answer["content"] = reply.text + piece
            if piece:
                yield piece
