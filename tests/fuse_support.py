"""Helpers that the tests of `fuse` share."""

import contextlib

import torch


@contextlib.contextmanager
def fused_norms(count, adds):
    """Asserts how often the norm operator runs, and how often it adds too."""
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=cpu, record_shapes=True) as profile:
        yield
    events = [e for e in profile.events() if e.name == "fused_norm::norm"]
    calls = [e for e in events if getattr(e.cpu_parent, "name", None) != e.name]
    assert (len(calls), sum(bool(call.input_shapes[1]) for call in calls)) == (count, adds)
