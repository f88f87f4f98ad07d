"""A model's files: Darknet weights, checkpoints, the zoo and ONNX."""
