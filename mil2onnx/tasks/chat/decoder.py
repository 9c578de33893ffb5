"""Scores the token that follows a text, and keeps the KV cache, so that only what is new is computed."""

from collections.abc import Sequence

import numpy as np

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, RunError
from mil2onnx.mil.types import Array
from mil2onnx.session import Session
from mil2onnx.tasks.chat.ports import least_size
from mil2onnx.tasks.chat.route import Route
from mil2onnx.tasks.chat.scores import BestLogits, Logits, gives_only_best

_FINITE_MASK = -3e4  # It leaves room in fp16 for the score that it is added to.


class Decoder:
    """Scores the next token, and keeps the cache of those before it.

    `body` is a whole model, or its embedding and its chunks, which a `head` then follows.
    `slice_sizes` says how the vocabulary is cut up, for a model that gives only the best of each slice.
    """

    def __init__(self, body: Sequence[Session], head: Session | None, slice_sizes: Sequence[int]) -> None:
        self._body, self._head = body, head
        functions = body[-1].interfaces
        self._step = Route(body, next((name for name in ("infer", "decode") if name in functions), ""))
        self._prefill = self._optional_route("prefill")
        # Past a sliding window, this function shifts the caches that have only that window.
        self._rotating = self._optional_route("infer_rotate")
        if not self._step.lengths:
            raise Mil2OnnxError("the model's parts take different numbers of tokens")

        self.table_rows = self._step.inputs[0].text.table_rows
        last = head.interface if head else self._step.interfaces[-1]
        is_best_only = gives_only_best(last)
        self.logits = BestLogits(self.table_rows or 0, slice_sizes) if is_best_only else Logits(last)

        rows = self._cache_rows()
        self._has_state, self._is_positional = bool(rows), None not in rows
        reach = [size for inputs in self._step.inputs for size in inputs.reach]
        reach.append(limits.DIMENSION if rows else self._step.lengths[-1])
        self._window = min([*reach, *filter(None, rows)])
        self.context = min(reach) if self._rotating else self._window  # The most tokens in a text.

        self._step_may_pad = self._is_positional and (head is not None or self.logits.has_each_token)
        has_every_length = self._step.lengths[0] == 1 and (rows or len(self._step.lengths) >= self.context)
        if not (has_every_length or self._step_may_pad):
            raise Mil2OnnxError(
                "the model takes texts of only some lengths, and padding would change its result"
            )
        self._cached: list[int] = []
        self._is_unsure = False  # Whether a call was cut short, so that the state may have more than that.
        self._hidden_score = -np.inf  # Only this lets the cpu target skip the rows that are not in use.

    def _optional_route(self, function: str) -> Route | None:
        route = Route(self._body, function) if function in self._body[-1].interfaces else None
        return route if route and route.lengths else None

    def _cache_rows(self) -> list[int | None]:
        """How many positions each state holds. None is for one that may be recurrent, and so no KV cache."""
        rows = []
        for interface, inputs in zip(self._step.interfaces, self._step.inputs):
            axes = {write.state: write.axis for write in interface.state_writes}
            for state in interface.states:
                blended = next((size for size in inputs.blended_rows if size in state.shape[-2:-1]), None)
                rows.append(int(state.shape[axes[state.name]]) if state.name in axes else blended)
        return rows

    def scores(self, text: list[int]) -> Array:
        """A score for each token that may follow `text`, which must fit the context."""
        scores = self._computed(text)
        if np.isnan(scores.max()) and self._hidden_score == -np.inf:  # The model multiplies its mask by 0.
            self._hidden_score = _FINITE_MASK
            self._forget()
            scores = self._computed(text)
        if not np.isfinite(scores.max()):
            self._forget()
            raise RunError("the model's logits are not finite" + self._cure())
        return scores

    def _cure(self) -> str:
        is_half = any(each.interface.precision == "source" for each in self._body)
        return ': try `precision="fp32"`' if is_half else ""

    def looks_ahead(self) -> bool:
        """Whether a token's scores depend on later tokens, as an encoder's do and a decoder's do not."""
        if self._has_state or not self.logits.has_each_token or self.context < 2:
            return False
        size = least_size(self._step.lengths, 2)
        one, other = (self._read(self._step.run([1, last], 0, size, _FINITE_MASK), -size) for last in (2, 3))
        return bool(np.abs(one - other).max() > 0.1 * one.std())

    def _computed(self, text: list[int]) -> Array:
        self._rewind_for(text)
        while True:
            start = len(self._cached)
            route, end = self._next_call(start, len(text))
            size = least_size(route.lengths, end - start)
            # Padding must not run past the cache, so the call starts earlier and repeats some tokens.
            first = start if size == end - start else max(min(start, self._window - size), 0)
            self._is_unsure = True
            outputs = route.run(text[first:end], first, size, self._hidden_score)
            self._cached += text[start:end]
            self._is_unsure = False
            if end == len(text):
                return self._read(outputs, end - 1 - first - size)

    def _next_call(self, start: int, length: int) -> tuple[Route, int]:
        """The function that takes the text on from `start`, and where it stops."""
        if not self._has_state:
            return self._step, length
        if self._rotating and start >= self._window:
            return self._rotating, start + 1
        # The last token is never prefilled, as that function may give no logits or the wrong row's.
        waiting = min(length - 1, self._window) - start
        if self._prefill and waiting and (count := self._prefill.portion(waiting, self._is_positional)):
            return self._prefill, start + count
        waiting = min(length, self._window) - start
        return self._step, start + (self._step.portion(waiting, self._step_may_pad) or waiting)

    def _read(self, outputs: dict[str, Array], row: int) -> Array:
        if self._head is None:
            return self.logits.read(outputs, row)
        hidden = next(iter(outputs.values()))[:, row, None]
        return self.logits.read(self._head.run({self._head.interface.inputs[0].name: hidden}), -1)

    def _rewind_for(self, text: list[int]) -> None:
        """Keeps what the cache shares with `text`, short of its last token."""
        cached = self._cached
        shared = min(len(cached), len(text) - 1) if self._has_state else 0
        if cached[:shared] != text[:shared]:
            shared = next(index for index in range(shared) if cached[index] != text[index])
        # The later rows of a KV cache are masked until they are written again, unless it has shifted.
        may_have_shifted = self._rotating and len(cached) + self._is_unsure > self._window
        if self._is_positional and not may_have_shifted:
            del cached[shared:]
        elif shared < len(cached) or self._is_unsure:
            self._forget()

    def _forget(self) -> None:
        self._cached, self._is_unsure = [], True
        for session in self._body:
            session.reset_state()
        self._is_unsure = False
