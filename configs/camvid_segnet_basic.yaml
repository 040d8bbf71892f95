# SegNet-Basic on CamVid, second half: near full size, from the network of camvid_segnet_basic_start.yaml.
# See docs/results.md.
#
#   seg-uncertainty train --config configs/camvid_segnet_basic.yaml --init runs/segnet-start \
#       --out runs/segnet-basic --images CAMVID/train --masks CAMVID/trainannot
#
# The classes, the void label, the normalisation and the dropout come from the checkpoint.
steps: 1750
save_every: 250
batch_size: 4
learning_rate: 0.0006
weight_decay: 0.05
class_weights: sqrt-median-frequency
match_areas: false  # as measured in docs/results.md; true gives truer areas

crop: 160
scale: [0.75, 1.2]
flips: horizontal
brightness: 0.2
balanced_crops: 0.5
