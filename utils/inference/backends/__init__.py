"""The back ends that run a model: torch, ONNX Runtime, TensorRT and OpenVINO."""
