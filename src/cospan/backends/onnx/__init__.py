"""From a lowered program to an ONNX model."""
