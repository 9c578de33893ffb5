"""Times a 4-bit chat beside transformers' `generate` on the source model, from the prompt to the text.

python -m models.recipes smollm_int4    # in the environment of models/requirements.txt
python -m benchmarks.chat [MODEL] [--source NAME] [--threads N]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import torch
import transformers

import mil2onnx

MODEL = Path(__file__).parents[1] / "models/exported/smollm_int4.mlpackage"
SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = (
    "The keeper of the lighthouse climbed the stairs every evening. " * 16 + "Tell the rest of her story."
)
TOKENS = 32

Runner = Callable[[Callable[[], None]], None]  # Answers the prompt, and calls back as each token comes.


def our_runner(model: Path, source: str, threads: int, int8: bool) -> Runner:
    chat = mil2onnx.Chat(
        model, "cpu", tokenizer=source, threads=threads, int8_activations=int8, temperature=0
    )
    turns = iter(range(1000))

    def run(on_token: Callable[[], None]) -> None:
        # A new start keeps the last round's cache from serving this one.
        chat.messages = [{"role": "system", "content": str(next(turns))}]
        for _ in chat.stream(PROMPT, max_tokens=TOKENS):
            on_token()

    return run


def transformers_runner(source: str) -> Runner:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source).float()
    messages = [{"role": "system", "content": "0"}, {"role": "user", "content": PROMPT}]

    def run(on_token: Callable[[], None]) -> None:
        class Streamer(transformers.TextStreamer):
            def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
                if not stream_end:
                    on_token()

        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        model.generate(**inputs, do_sample=False, max_new_tokens=TOKENS, streamer=Streamer(tokenizer, True))

    return run


def milliseconds(run: Runner, clock: Callable[[], float]) -> list[float]:
    """The time that each token took, the first with the prompt."""
    moments = [clock()]
    run(lambda: moments.append(clock()))
    return [(later - earlier) * 1000 for earlier, later in pairwise(moments)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", type=Path, default=MODEL)
    parser.add_argument("--source", default=SOURCE)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="For a busy machine. It omits the template.")
    given = parser.parse_args()
    torch.set_num_threads(given.threads)
    runners = {"transformers": transformers_runner(given.source)}
    for name, int8 in ("mil2onnx", False), ("mil2onnx, 8-bit activations", True):
        runners[name] = our_runner(given.model, given.source, given.threads, int8)
    clock = time.process_time if given.cpu_time else time.perf_counter
    rounds = [{name: milliseconds(run, clock) for name, run in runners.items()} for _ in range(given.rounds)]
    firsts = {name: statistics.median(each[name][0] for each in rounds) for name in runners}
    others = {name: statistics.median(ms for each in rounds for ms in each[name][1:]) for name in runners}
    print("| Runner | First token, ms | Each further token, ms | Speed-up of decoding |\n|" + " --- |" * 4)
    for name in runners:
        speed_up = others["transformers"] / others[name]
        print(f"| {name} | {firsts[name]:.0f} | {others[name]:.1f} | {speed_up:.2f} |")


if __name__ == "__main__":
    main()
