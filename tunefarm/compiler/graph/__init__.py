"""Cutting an ONNX graph into tasks and choosing their layouts, without TVM."""
