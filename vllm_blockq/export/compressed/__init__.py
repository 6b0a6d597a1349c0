"""The export for vLLM without blockq, in the format of compressed-tensors."""
