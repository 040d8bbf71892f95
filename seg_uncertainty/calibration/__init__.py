"""What is fitted on labelled images that the network did not train on.

`probabilities` has the temperature and the label sets, and `error_model` each pixel's chance of error.
`familiarity` flags unusual images. `estimates` gives a folder's quality without masks, with intervals.
"""
