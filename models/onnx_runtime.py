"""Imports ONNX Runtime with its telemetry switched off."""

import os
from typing import Any

from models.errors import require


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime = require("onnxruntime", "Running ONNX")
    runtime.disable_telemetry_events()
    return runtime
