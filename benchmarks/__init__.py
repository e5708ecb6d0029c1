"""Times each roiops op beside torchvision. Run `python -m benchmarks --help`."""
