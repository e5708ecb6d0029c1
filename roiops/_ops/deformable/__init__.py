"""Ops that read bilinear samples at learned places: deformable attention and convolution."""
