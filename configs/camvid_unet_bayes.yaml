# Fine-tunes the network of camvid_unet.yaml with Bayes by Backprop. Its dropout is removed.
#
#   seg-uncertainty train --config configs/camvid_unet_bayes.yaml --init runs/camvid --out runs/camvid-bayes \
#       --images CAMVID/train --masks CAMVID/trainannot
#
# The classes, the void label and the normalisation come from the checkpoint.
method: bayes-by-backprop
# The encoder stays fixed in prediction, so it runs once for all samples.
bayesian_layers: [decoder]
sigma_share: 0.1
prior: gaussian
prior_sigma: 1.0
rho_learning_rate: 0.01

steps: 200
batch_size: 8
learning_rate: 0.0002
class_weights: sqrt-median-frequency
match_areas: false  # as measured in docs/results.md; true gives truer areas

crop: 192
scale: [0.7, 1.4]
flips: horizontal
brightness: 0.2
balanced_crops: 0.5
