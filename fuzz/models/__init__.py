"""Random valid ONNX models, run as optimised machine code and compared with unoptimised NumPy."""
