"""The adapters for mmcv, MMDetection and MMRotate.

`ext` has the functions of the compiled module `mmcv._ext`, and `ops` replaces those of mmcv's ops that are
written in Python. `link` turns both on for every process. Only a patch also fuses the `layers` above them.
"""
