import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)], scope="session")
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=needs_gpu)], scope="session")
def cuda(request):
    return request.param


@pytest.fixture(params=[torch.float16, torch.bfloat16, torch.float32], ids=str, scope="session")
def dtype(request):
    return request.param


@pytest.fixture(params=["layer", "rms"], scope="session")
def kind(request):
    return request.param


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
