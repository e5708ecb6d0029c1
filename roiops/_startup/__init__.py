"""What every Python process under `python -m roiops run` loads as it starts.

This folder is on their PYTHONPATH, so they import its files as top-level modules, without roiops and torch.
The files therefore import neither each other by package nor anything slow.
"""
