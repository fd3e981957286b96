"""`python -m fused_norm`: the main job's error and speed, beside PyTorch's."""

import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import fused_norm
from fused_norm import reference
from fused_norm.timing import wall_time

EPS = 1e-5
Function = Callable[[Tensor, Tensor, Tensor], Tensor]
# Name: ours, then PyTorch's.
JOBS: dict[str, tuple[Function, Function]] = {
    "skip_layer_norm": (
        lambda x, s, w: fused_norm.skip_layer_norm(x, s, w, w, EPS),
        lambda x, s, w: F.layer_norm(x + s, w.shape, w, w, EPS),
    ),
    "skip_rms_norm": (
        lambda x, s, w: fused_norm.skip_rms_norm(x, s, w, EPS),
        lambda x, s, w: F.rms_norm(x + s, w.shape, w, EPS),
    ),
}


def compare(name: str, rows: int, width: int, device: torch.device) -> bool:
    """Prints one line of the table, and returns whether our result is within the contract."""
    x, s = torch.randn(2, rows, width, dtype=torch.bfloat16, device=device)
    w = torch.randn(width, dtype=torch.bfloat16, device=device)
    centered = name == "skip_layer_norm"
    expected = reference.norm(x, s, w, w if centered else None, EPS, centered=centered).result
    errors = [expected.error(function(x, s, w)) for function in JOBS[name]]
    times = [wall_time(partial(function, x, s, w), device) for function in JOBS[name]]
    print(
        f"{name:16} {f'{rows} x {width}':>13} {errors[0]:8.2f} {errors[1]:8.2f} "
        f"{times[0]:9.1f} {times[1]:9.1f} {times[1] / times[0]:8.2f}x"
    )
    return errors[0] <= 1


def main() -> None:
    build = fused_norm.build_info()
    on_gpu = bool(build["cuda"]) and torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    cuda = f"CUDA architectures {build['cuda']}" if build["cuda"] else "CPU-only"
    print(f"fused_norm, built for PyTorch {build['torch']}, {cuda}")
    if torch.cuda.is_available() and not on_gpu:
        print("This machine has a GPU. To use it, install fused_norm again on this machine.")
    cpu = f"the CPU ({build['cpu']}, {torch.get_num_threads()} threads)"
    print(f"Running on {torch.cuda.get_device_name() if on_gpu else cpu}, in bfloat16\n")
    print(f"{'':30} {'error':>17} {'microseconds':>19}")
    print(f"{'':16} {'rows x width':>13}     ours  PyTorch      ours   PyTorch  speed-up")
    shapes = [(8, 4096), (8192, 4096), (8192, 4097)] if on_gpu else [(128, 768), (2048, 1024)]
    right = [compare(name, *shape, device) for name in JOBS for shape in shapes]
    print("\nError: the worst element's, against float64, in units in the last place.")
    if not all(right):
        sys.exit("fused_norm gave a result outside its error contract")


if __name__ == "__main__":
    main()
