"""The network, its settings and its file. Start with `rcnn.py`."""
