"""Running a finished model on images, with ONNX Runtime and without torch."""
