"""`export`: writing a network, its maps and its calibration as one ONNX file."""
