"""What rounding does to a whole model, found by emulating it in ONNX Runtime. Callers ask `policies`."""
