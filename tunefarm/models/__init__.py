"""Darknet, ONNX and built-in models, each read into one ONNX graph."""
