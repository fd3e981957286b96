"""The CPU kernels' memory stays bounded, however many shapes they see."""

import os
from pathlib import Path

import torch

import fused_norm


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def products(sizes, dtype):
    for k in sizes:
        m, n = 9 + k % 97, 1 + k % 131
        a, weight = torch.ones(m, k, dtype=dtype), torch.ones(n, k + k % 3, dtype=dtype)[:, :k]
        fused_norm.gemm_softmax(a, weight.T.contiguous())
        fused_norm.linear_log_prob(a, weight, torch.zeros(m, dtype=torch.long))


def test_new_shapes_leave_nothing_behind(dtype):
    products(range(1000, 1040), dtype)
    before = resident_bytes()
    products(range(1, 1000), dtype)
    assert resident_bytes() - before < 16 << 20
