"""Faster R-CNN on roiops.

`detector.model` has the network, `detector.model_file` its files, and `detector.cli` the `rcnn` command.
"""
