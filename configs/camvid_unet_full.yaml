# The network of camvid_unet.yaml, trained for longer on larger crops. See docs/results.md.
#
#   seg-uncertainty train --config configs/camvid_unet_full.yaml --out runs/camvid-full \
#       --images CAMVID/train --masks CAMVID/trainannot
classes: 11
ignore: 11

model: unet
encoder: tu-resnet18
pretrained: true
dropout: 0.5

steps: 3000  # sized for 2 hours on 2 cores without bf16
save_every: 500
batch_size: 6
learning_rate: 0.001
weight_decay: 0.05
class_weights: sqrt-median-frequency
match_areas: false  # as measured in docs/results.md; true gives truer areas

crop: 224
scale: [0.7, 1.4]
flips: horizontal
brightness: 0.3
balanced_crops: 0.5
