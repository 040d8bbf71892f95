# SegNet-Basic on CamVid, first half: from random weights, on reduced frames. camvid_segnet_basic.yaml follows it.
#
#   seg-uncertainty train --config configs/camvid_segnet_basic_start.yaml --out runs/segnet-start \
#       --images CAMVID/train --masks CAMVID/trainannot
classes: 11
ignore: 11

model: segnet-basic
dropout: 0.1

steps: 1800
save_every: 300
batch_size: 5
learning_rate: 0.0008
weight_decay: 0.05
class_weights: sqrt-median-frequency
match_areas: false  # as measured in docs/results.md; true gives truer areas

crop: 112
scale: [0.45, 0.8]
flips: horizontal
brightness: 0.2
balanced_crops: 0.5
