"""Anchors, IoU, box coding and matching."""
