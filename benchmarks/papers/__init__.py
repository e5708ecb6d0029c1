"""The shape of the Fast and Faster R-CNN papers' tables, on a small data set."""
