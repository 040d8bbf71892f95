init: dropout.safetensors
images: data/images
masks: data/masks
dropout: 0
crop: [12, 16]
scale: [1, 1]
flips: none
brightness: 0
balanced-crops: 0
batch-size: 8
steps: 6
save-every: 3
learning-rate: 1e-2
precision: fp32
device: cpu
out: training
