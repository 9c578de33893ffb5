"""Renders an untrusted template, within limits on its time, its memory and its output.

Jinja's sandbox keeps a template from Python's objects, but not from `9 ** 9 ** 9` or an endless loop.
Only a process of its own can be stopped in those.
"""

import json
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from mil2onnx import limits
from mil2onnx.errors import Mil2OnnxError, printable

_RENDERER = Path(__file__).with_name("renderer.py")
_POLL_SECONDS = 0.02


class TemplateRefusalError(Mil2OnnxError):
    """The template works, and does not take these messages."""


def render(source: str, variables: Mapping[str, Any]) -> str:
    request = {
        "source": source,
        "variables": variables,
        "seconds": limits.TEMPLATE_SECONDS,
        "most_characters": len(json.dumps(variables)) + limits.TEMPLATE_ADDED_CHARACTERS,
    }
    answer = _answer_to(json.dumps(request).encode())
    if "refusal" in answer:
        raise TemplateRefusalError(
            f"the chat template refuses these messages: {printable(answer['refusal'])}"
        )
    if "error" in answer:
        raise Mil2OnnxError(f"the chat template failed: {printable(answer['error'])}")
    return answer["text"]


def _answer_to(request: bytes) -> dict[str, str]:
    pipe = subprocess.PIPE
    # -P keeps the script's neighbours from hiding modules of the same name.
    with subprocess.Popen([sys.executable, "-P", _RENDERER], stdin=pipe, stdout=pipe, stderr=pipe) as process:
        output, complaint = _watch(process, request)
    if b"Timeout (" in complaint:
        raise Mil2OnnxError(f"the chat template ran for over the limit of {limits.TEMPLATE_SECONDS} seconds")
    try:
        return dict(json.loads(output))
    except ValueError:
        reason = complaint.decode(errors="replace").strip().rpartition("\n")[2]
        return {"error": reason or f"its process ended with status {process.returncode}"}


def _watch(process: "subprocess.Popen[bytes]", request: bytes) -> tuple[bytes, bytes]:
    """What the process prints. Its memory is polled, as only Linux would enforce a limit."""
    with ThreadPoolExecutor(1) as pool:
        printed = pool.submit(process.communicate, request)
        try:
            while not wait([printed], _POLL_SECONDS).done:
                if _memory_of(process.pid) > limits.TEMPLATE_BYTES:
                    limit = limits.size_text(limits.TEMPLATE_BYTES)
                    raise Mil2OnnxError(f"the chat template took over the limit of {limit} of memory")
        finally:
            process.kill()
    return printed.result()


def _memory_of(pid: int) -> int:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        # On Windows, the Python of a virtual environment only starts the real one.
        family = [process, *(process.children() if sys.platform == "win32" else ())]
        return sum(each.memory_info().rss for each in family)
    return 0
