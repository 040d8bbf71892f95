"""The parts of tools/reproduce_camvid.py."""
