"""The second opinion: an independent judge of a segmentation, built on a frozen encoder.

encoder.py      The encoder, and the tiles that a picture is cut into for it.
features.py     Keeping its features on disk.
references.py   Choosing and encoding the pictures that it learns from, whoever the teacher is.
probe.py        The small classifier that learns from masks, and its fit.
opinion.py      What is stored of that, and running a second opinion on pictures of any size.
self_taught.py  The stiffer judges that learn from the network itself.
answered.py     What a person's answers add to those.
judging.py      Weighing those judges against the network, pixel by pixel.
smoothing.py    Averaging fields, within the picture's edges or across them.
"""
