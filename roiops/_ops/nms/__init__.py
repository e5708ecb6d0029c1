"""Non-maximum suppression, and the stages of a detector that end in it."""
