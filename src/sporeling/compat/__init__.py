"""Other runtimes' interfaces over `Session`: `onnxruntime`, `tflite` and `mindspore_lite`.

Each has an `install()` that takes over the other runtime's import name.
"""
