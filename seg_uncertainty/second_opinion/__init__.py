"""The second opinion: an independent judge of a segmentation, built on a frozen encoder.

encoder.py     The encoder, and the tiles that a picture is cut into for it.
probe.py       The small classifier of the encoder's features, and its fit.
references.py  Choosing and encoding the pictures that it learns from, whoever labelled them.
opinion.py     What is stored of a fitted second opinion, and running it on pictures.
"""
