import gc
from contextlib import contextmanager

import pytest
import torch

import stepdoctor


@contextmanager
def real_gpu(limit):
    """A card on which this process may allocate `limit` more bytes."""
    # cuBLAS takes a workspace on first use, in forward's thread and in backward's.
    torch.nn.Linear(8, 8).cuda()(torch.ones(8, 8, device="cuda")).sum().backward()
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + limit) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture(params=["virtual", pytest.param("real", marks=pytest.mark.gpu)])
def scale(request):
    """Runs the test on a GPU of 4 MiB times this: a real allocator works in blocks of megabytes."""
    is_real = request.param == "real"
    with real_gpu(256 * 4 * 2**20) if is_real else stepdoctor.virtual_gpu("4MiB"):
        yield 256 if is_real else 1
