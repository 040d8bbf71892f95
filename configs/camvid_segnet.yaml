# Bayesian SegNet on CamVid (Kendall, Badrinarayanan and Cipolla, arXiv 1511.02680). It needs a GPU, and it has
# not been run in full here. The batch size, momentum and step count are those of the authors' SegNet-Tutorial.
#
#   seg-uncertainty train --config configs/camvid_segnet.yaml --out runs/segnet \
#       --images CAMVID/train --masks CAMVID/trainannot
classes: 11
ignore: 11

model: segnet
pretrained: true  # torchvision's VGG-16 with batch norm
dropout: 0.5

steps: 60000
save_every: 1000
batch_size: 4
optimizer: sgd
learning_rate: 0.001
schedule: constant
weight_decay: 0.0005
class_weights: median-frequency
match_areas: false  # as in the paper

# Whole images, without augmentation.
crop: [360, 480]
scale: [1, 1]
flips: none
brightness: 0
balanced_crops: 0
