"""The CPU kernels' memory stays bounded, however many shapes they see."""

import os
import subprocess
import sys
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


AT_THE_LIMIT = """
import os, resource, torch, fused_norm
x = torch.randn(512, 1024).bfloat16() + 1  # which starts PyTorch's threads
out, before = torch.empty_like(x), resource.getrlimit(resource.RLIMIT_AS)
calls = [lambda: fused_norm.rms_norm(x, 1024, out=out), lambda: fused_norm.gemm_softmax(x, x.T),
         lambda: fused_norm.linear_top_k(x, x, 3),
         lambda: fused_norm.softmax(x.expand(256, -1, -1))]
for spare in range(0, 4 << 20, 1 << 18):
    size = int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (size + spare, before[1]))
    for call in calls:
        try:
            call()
        except (RuntimeError, MemoryError):
            print("raised")
    resource.setrlimit(resource.RLIMIT_AS, before)
print(torch.allclose(calls[0]().float(), torch.rms_norm(x, [1024]).float(), rtol=0.01))
"""


def test_a_failed_allocation_raises():
    process = subprocess.run([sys.executable, "-c", AT_THE_LIMIT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("raised") >= 16 and process.stdout.endswith("True\n")
