"""Where ONNX Runtime keeps its native module, from which programs import the error classes."""

from sporeling.compat.onnxruntime.capi import build_and_package_info, onnxruntime_pybind11_state

__all__ = ["build_and_package_info", "onnxruntime_pybind11_state"]
