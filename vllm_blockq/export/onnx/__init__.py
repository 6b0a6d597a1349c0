"""The export for onnxruntime-genai. Importing its modules needs the `onnx` extra."""

import os

# Its builder loads the runtimes, which read this as they start.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
