import pytest

import stepdoctor


@pytest.fixture
def gpu():
    with stepdoctor.virtual_gpu("t4") as gpu:
        yield gpu


@pytest.fixture(params=["virtual", pytest.param("real", marks=pytest.mark.gpu)])
def card(request):
    """Runs a test twice: on the virtual GPU, and on a real one where there is one."""
    if request.param == "virtual":
        request.getfixturevalue("gpu")
