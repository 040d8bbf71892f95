format_version: 1
checkpoint: [dropout.safetensors]
calibration: calibration.safetensors
images: mixed/images
masks: mixed/masks
samples: 4
device: cpu
out: results
