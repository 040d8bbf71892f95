# A U-Net with dropout on CamVid's 11 classes, in 700 steps.
#
#   seg-uncertainty train --config configs/camvid_unet.yaml --out runs/camvid \
#       --images CAMVID/train --masks CAMVID/trainannot
#
# Add --classes FILE to give the classes names and colours.
classes: 11
ignore: 11

model: unet
encoder: tu-resnet18
pretrained: true
dropout: 0.5

steps: 700
batch_size: 8
learning_rate: 0.002
weight_decay: 0.01
class_weights: sqrt-median-frequency
match_areas: false  # as measured in docs/results.md; true gives truer areas

crop: 192
scale: [0.7, 1.4]
flips: horizontal
brightness: 0.2
balanced_crops: 0.5
