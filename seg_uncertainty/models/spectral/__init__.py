"""Dense 2D convolution on the CPU with fewer multiplications: a product of spectra, tile by tile."""
