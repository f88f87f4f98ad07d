"""From images and video to detections. Only the torch back end imports torch."""

# Here, so that a command can list them without loading any.
BACKENDS = ("auto", "torch", "onnx", "openvino", "tensorrt")
