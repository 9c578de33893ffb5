"""`python -m mil2onnx`."""

from mil2onnx.cli import main

if __name__ == "__main__":
    main(prog_name="mil2onnx")
