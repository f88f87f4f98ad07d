"""The input that each family of detectors expects, as keys of [net]. An ONNX graph does not say it.

The table is apart from `families/`, so that the command line can list its names without importing torch or onnx.
"""

_LETTERBOX = {"letter_box": "1", "letter_box_fill": "114"}
_IN_CORNER = _LETTERBOX | {"letter_box_align": "corner"}

PREPROCESSING = {
    "ultralytics": _LETTERBOX,
    "yolox": _IN_CORNER | {"channel_order": "bgr", "pixel_max": "255"},
    "yolox-legacy": _IN_CORNER | {"pixel_mean": "0.485,0.456,0.406", "pixel_std": "0.229,0.224,0.225"},
}
