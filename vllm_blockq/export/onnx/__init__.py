"""The export for onnxruntime-genai. Importing its modules needs the `onnx` extra."""
