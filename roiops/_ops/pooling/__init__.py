"""Ops that pool regions of a feature map, and the pasting of masks, which undoes that."""
