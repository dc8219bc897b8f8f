"""ONNX export: tracing, the waveform front end, quantization and complexity counts."""
