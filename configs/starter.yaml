# Copy this file, fill in the first block, and run:
#
#   seg-uncertainty train --config my.yaml
#
# Each key is a flag of `seg-uncertainty train --help`, and a flag wins over this file. Paths are relative to the
# folder that you run the command in. The values below the first block are the defaults.

images: my-data/images  # pictures, GeoTIFFs or NIfTI volumes; the folders may be nested
masks: my-data/masks    # x.png or x_mask.png for the image x.jpg
classes: 2              # a count that includes the background, or a class table such as classes.csv
out: runs/my-model      # the same command resumes an unfinished run here

# ignore: 255                     # the mask value of pixels that have no label
# val_images: my-data/val/images  # held-out images, scored at every save
# val_masks: my-data/val/masks

model: unet
encoder: tu-resnet18  # tu-resnet50 is larger and slower
pretrained: true      # downloads ImageNet weights once
dropout: 0.5          # what makes the network random, and so gives it uncertainty
# init: other/model.safetensors  # to fine-tune; then delete the four keys above and learning_rate

steps: 700  # raise it while val_miou still rises with longer runs
batch_size: 8
learning_rate: 0.002
class_weights: sqrt-median-frequency  # or median-frequency, or none
match_areas: true                     # undoes what those weights do to the classes' areas

crop: 192          # large enough to hold an object and some of its surroundings
scale: [0.7, 1.4]  # the least and the greatest zoom
flips: none        # horizontal for photos, all for microscopy and aerial images; never if a class has a side
rotate: 0          # degrees either way
brightness: 0.2    # 0, if the absolute values matter
