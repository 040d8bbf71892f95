"""Choosing where dropout goes, and at what rate, by trying it on labelled images."""
