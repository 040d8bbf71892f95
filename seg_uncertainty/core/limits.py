"""The stated limits. Input past one of them is refused before it is decoded."""

MAX_CLASSES = 4096
# With more classes, the metrics have no confusion matrix.
MAX_CONFUSION_CLASSES = 256
# Where classes overlap, a pixel's label has a bit for each class.
MAX_OVERLAPPING = 31
# Of one image, as in nnU-Net's layout. More files of one name are frames or slices.
MAX_CHANNEL_FILES = 64
MAX_SAMPLES = 100_000
# For a picture or volume that is held whole. GeoTIFFs are read window by window.
MAX_PIXELS = 2**28
MAX_RASTER_PIXELS = 2**36
# Up to four channels may fill the whole pixel limit; more leave room for fewer pixels.
MAX_VALUES = 4 * MAX_PIXELS
# For the text and colour profile in a PNG, once unpacked.
MAX_PNG_TEXT_BYTES = 2**28
MAX_RESIZE = 2**14
# For configs, class tables and label maps.
MAX_TEXT_BYTES = 2**20
MAX_NESTING = 16
# Of one spot check. Its page holds pictures of each.
MAX_QUESTIONS = 5000
# For one file of annotations, which is held whole.
MAX_ANNOTATION_BYTES = 2**29

# Above this many pixels (or voxels) an input is tiled without being asked.
AUTO_TILE_PIXELS = 2**22
# And above this many pixels times classes, which take about 4 GiB.
AUTO_TILE_VALUES = 160 * 2**20
