"""Times all-MiniLM-L6-v2 on 1,000 sentences, from strings to embeddings, beside transformers.

python -m models.recipes minilm    # in the environment of models/requirements.txt
pip install -e . torch transformers && python -m benchmarks.embedding [MODEL] [--sentences FILE] [--threads N]

MODEL is any Core ML export of it. One with a vector for each token also needs --pool mean.
"""

import argparse
import os
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers

import mil2onnx

SOURCE = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES, ROUNDS = 1000, 3
TEXT = """a small boat left the harbour before dawn while two engineers checked every valve and nobody on the
quay noticed that the weather was turning cold"""

Embedder = Callable[[list[str]], np.ndarray]


def made_up_sentences() -> list[str]:
    chance = random.Random(0)
    return [" ".join(chance.choices(TEXT.split(), k=chance.randint(5, 25))) + "." for _ in range(SENTENCES)]


def transformers_embedder(batch: int) -> Embedder:
    """As sentence-transformers does it: the sentences are sorted by length, and each batch is padded."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SOURCE)
    model = transformers.AutoModel.from_pretrained(SOURCE).eval()

    def embed(sentences: list[str]) -> np.ndarray:
        order = np.argsort([-len(sentence) for sentence in sentences])
        rows = []
        for start in range(0, len(order), batch):
            texts = [sentences[index] for index in order[start : start + batch]]
            inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
            rows.append((model(**inputs)[0] * inputs.attention_mask[..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(rows)).numpy()[np.argsort(order)]

    return embed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "model", nargs="?", default=Path(__file__).parents[1] / "models/exported/minilm.mlpackage"
    )
    parser.add_argument("--sentences", type=Path, help="One a line. Default: made-up ones of 5 to 25 words.")
    parser.add_argument("--pool")
    parser.add_argument("--threads", type=int, default=1)
    given = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(given.threads)
    torch.set_grad_enabled(False)
    sentences = given.sentences.read_text("utf-8").splitlines() if given.sentences else made_up_sentences()
    encoder = mil2onnx.TextEncoder(
        given.model, "cpu", tokenizer=SOURCE, pool=given.pool, threads=given.threads
    )
    embedders = {"mil2onnx": encoder.embed, "transformers": transformers_embedder(32)}
    times, results = {name: [] for name in embedders}, {}
    for _ in range(ROUNDS):
        for name, embed in embedders.items():
            started = time.perf_counter()
            results[name] = embed(sentences)
            times[name].append(time.perf_counter() - started)
    ours, theirs = (statistics.median(each) for each in times.values())
    found, wanted = results.values()
    cosine = np.median((found * wanted).sum(1) / np.linalg.norm(found, axis=1))
    print("| Sentences | mil2onnx | transformers | Speed-up | Median cosine |\n|" + " --- |" * 5)
    print(f"| {len(sentences):,} | {ours:.2f} s | {theirs:.2f} s | {theirs / ours:.2f} | {cosine:.5f} |")


if __name__ == "__main__":
    main()
