"""From a trained network to a release: ONNX, quantization and calibration."""
