"""Times SmolLM2 with 4-bit weights beside transformers, and beside onnxruntime-genai's own export of it.

python -m models.recipes smollm_int4    # in the environment of models/requirements.txt
pip install -e . torch transformers onnxruntime-genai && python -m benchmarks.decoding [--threads N]
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime_genai
import torch
import transformers

import mil2onnx

EXPORTED = Path(__file__).parents[1] / "models/exported"
SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, PROMPT, TOKENS, ROUNDS = 4096, 256, 24, 5

Feed = Callable[[list[int]], object]  # Takes a conversation's next tokens.
Runner = Callable[[], Feed]  # Starts a conversation.


def session_runner(threads: int, int8: bool) -> Runner:
    session = mil2onnx.Session(
        EXPORTED / "smollm_int4.mlpackage", "cpu", threads=threads, int8_activations=int8
    )

    def start() -> Feed:
        history: list[int] = []

        def feed(tokens: list[int]) -> object:
            earlier = len(history)
            history.extend(tokens)
            mask = np.triu(np.full((1, 1, len(tokens), len(history)), -np.inf, np.float16), earlier + 1)
            return session.run({"input_ids": np.array([tokens], np.int32), "causal_mask": mask})

        return feed

    return start


def transformers_runner() -> Runner:
    model = transformers.AutoModelForCausalLM.from_pretrained(SOURCE).float()

    def start() -> Feed:
        cache = transformers.DynamicCache()
        return lambda tokens: model(torch.tensor([tokens]), past_key_values=cache, logits_to_keep=1)

    return start


def genai_runner(threads: int, int8: bool) -> Runner:
    folder = EXPORTED / ("genai_int8" if int8 else "genai_fp32")
    if not (folder / "genai_config.json").exists():
        builder = [
            sys.executable,
            "-m",
            "onnxruntime_genai.models.builder",
            "-m",
            SOURCE,
            "-p",
            "int4",
            "-e",
            "cpu",
        ]
        places = ["-o", str(folder), "-c", str(EXPORTED / "downloads")]
        choices = ["hf_token=false", "prune_lm_head=true", f"accuracy_level={4 if int8 else 1}"]
        subprocess.run([*builder, *places, "--extra_options", *choices], check=True, capture_output=True)
    config = onnxruntime_genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = onnxruntime_genai.Model(config)

    def start() -> Feed:
        settings = onnxruntime_genai.GeneratorParams(model)
        settings.set_search_options(max_length=CONTEXT)
        feed: Feed = onnxruntime_genai.Generator(model, settings).append_tokens
        return feed

    return start


def milliseconds(feed: Feed, count: int) -> float:
    started = time.perf_counter()
    feed([100] * count)
    return (time.perf_counter() - started) * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=1)
    threads = parser.parse_args().threads
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    runners = {"transformers": transformers_runner()}
    for activations, int8 in (("fp32", False), ("8-bit", True)):
        runners[f"ours {activations}"] = session_runner(threads, int8)
        runners[f"genai {activations}"] = genai_runner(threads, int8)
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for _ in range(ROUNDS):
        for name, start in runners.items():
            time.sleep(0.1)  # The last runner's threads spin for a while.
            feed = start()
            times["The prompt", name].append(milliseconds(feed, PROMPT))
            times["A token", name] += [milliseconds(feed, 1) for _ in range(TOKENS)]
    print("| Work | Activations | mil2onnx | onnxruntime-genai | transformers | Speed-up |\n|" + " --- |" * 6)
    for work in ("A token", "The prompt"):
        for activations in ("fp32", "8-bit"):
            names = f"ours {activations}", f"genai {activations}", "transformers"
            ours, *peers = (statistics.median(times[work, name]) for name in names)
            cells = " | ".join(f"{ms:.{int(ms < 100)}f}" for ms in (ours, *peers))
            print(f"| {work} | {activations} | {cells} | {min(peers) / ours:.2f} |")


if __name__ == "__main__":
    main()
