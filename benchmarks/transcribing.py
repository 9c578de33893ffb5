"""Times `transcribe` on a short English recording, from samples to text, beside the model's source.

pip install -e . torch "transformers>=5.27" && python -m benchmarks.transcribing FOLDER SOURCE RECORDING

FOLDER has the Core ML parts of Parakeet TDT or of Whisper, and SOURCE is that model's name on the hub. The
peers are transformers, and its export to ONNX on ONNX Runtime. Both take the recording at its own length.
"""

import argparse
import tempfile
import warnings
from functools import partial
from pathlib import Path

import soundfile
import torch
import transformers

import mil2onnx
from benchmarks.speech_exports import Exporter, family_of
from benchmarks.turns import Runners, take_turns


def peers(source: str, samples: object, rate: int, folder: Path, threads: int) -> Runners:
    processor = transformers.AutoProcessor.from_pretrained(source)
    model, export, options = family_of(source)
    prepare = partial(processor, samples, sampling_rate=rate, return_tensors="pt", return_attention_mask=True)
    text_of = partial(processor.decode, skip_special_tokens=True)
    decode = export(Exporter(model, folder, threads), prepare().input_features)

    def generate() -> str:
        result = model.generate(**prepare(), **options)
        return text_of(getattr(result, "sequences", result)[0])

    return {
        "transformers": generate,
        "ONNX export": lambda: text_of(decode(prepare().input_features.numpy())),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("source", metavar="SOURCE")
    parser.add_argument("recording", type=Path, metavar="RECORDING", help="One channel at 16 kHz.")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(given.threads)
    torch.set_grad_enabled(False)
    samples, rate = soundfile.read(given.recording, dtype="float32")

    def ours(**options: str) -> object:
        transcriber = mil2onnx.Transcriber(given.folder, "cpu", threads=given.threads, **options)
        return lambda: transcriber.transcribe(samples, sample_rate=rate, language="en").text

    with tempfile.TemporaryDirectory() as folder:
        runners = peers(given.source, samples, rate, Path(folder), given.threads)
        runners |= {"mil2onnx": ours(), "mil2onnx --quantize int8": ours(quantize="int8")}
        times = take_turns(runners, given.rounds)
        print(f"| {len(samples) / rate:.1f} s | Milliseconds | Speed-up | Text |\n|" + " --- |" * 4)
        for name, runner in runners.items():
            print(f"| {name} | {times[name]:.0f} | {times['transformers'] / times[name]:.2f} | {runner()} |")


if __name__ == "__main__":
    main()
