from contextlib import contextmanager

import torch


@contextmanager
def profiled():
    """Yields a set, which afterwards names the ops of either library that did the work themselves.

    An op of torchvision's that only passed the call on to ours is left out.
    """

    def reaches_ours(event):
        return any(child.name.startswith("roiops::") or reaches_ours(child) for child in event.cpu_children)

    names = set()
    with torch.autograd.profiler.profile() as profile:
        yield names
    for event in profile.function_events:
        if event.name.startswith("roiops::") or (
            event.name.startswith("torchvision::") and not reaches_ours(event)
        ):
            names.add(event.name)


def libraries(names):
    return {name.partition("::")[0] for name in names}


def random_boxes(count, side=60):
    corners = torch.rand(count, 2) * side
    return torch.cat([corners, corners + 1 + torch.rand(count, 2) * side / 2], dim=1)


def assert_near(ours, theirs, tolerance=1e-4):
    """Within `tolerance` of the largest value, so that small gradients are held to their own size."""
    largest = theirs.abs().max().item() if theirs.numel() and theirs.is_floating_point() else 0
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance * largest)
