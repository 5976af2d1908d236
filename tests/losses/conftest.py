import pytest
import torch

import stepdoctor


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["virtual", pytest.param("real", marks=pytest.mark.gpu)])
def cuda(request):
    """Runs a test on the virtual GPU, and again on a real one where there is one."""
    if request.param == "real":
        yield None
    else:
        with stepdoctor.virtual_gpu("t4") as card:
            yield card
