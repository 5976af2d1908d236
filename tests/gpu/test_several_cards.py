import copy

import pytest
import torch
from torch import nn

import stepdoctor


@pytest.fixture(params=["virtual", pytest.param("real", marks=pytest.mark.gpu)], autouse=True)
def three_cards(request):
    if request.param == "virtual":
        with stepdoctor.virtual_gpu("3xt4"):
            yield
    elif torch.cuda.device_count() < 3:
        pytest.skip("needs three CUDA devices")
    else:
        yield


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.used = nn.Linear(2, 1)
        self.unused = nn.Linear(2, 1)
        self.seen = []

    def forward(self, rows):
        self.seen.append((rows.device.index, self.used.weight.device.index, len(rows)))
        return self.used(rows + torch.zeros(2, device="cuda")).square().sum()


def test_cards_do_not_mix():
    with pytest.raises(RuntimeError, match="at least two devices, cuda:0 and cuda:1!"):
        torch.ones(2, device=0) + torch.ones(2, device=1)


def test_each_card_has_its_own_memory():
    before = [torch.cuda.memory_allocated(index) for index in range(3)]
    with torch.cuda.device(1):
        tensor = torch.ones(128).cuda()
    assert tensor.device == torch.device("cuda:1")
    assert [torch.cuda.memory_allocated(i) - before[i] for i in range(3)] == [0, 512, 0]
    assert torch.cuda.current_device() == 0


@pytest.mark.filterwarnings("ignore:Was asked to gather along dimension 0")
def test_data_parallel_returns_a_loss_for_each_replica():
    model, rows = WithLoss(), torch.randn(8, 2)
    whole = copy.deepcopy(model).cuda()
    whole(rows.cuda()).backward()

    losses = nn.DataParallel(model.cuda(), device_ids=[0, 1, 2])(rows)
    assert sorted(model.seen) == [(0, 0, 3), (1, 1, 3), (2, 2, 2)]
    assert (losses.shape, losses.device) == ((3,), torch.device("cuda:0"))
    with pytest.raises(RuntimeError, match="only for scalar outputs"):
        losses.backward()
    losses.sum().backward()
    torch.testing.assert_close(model.used.weight.grad, whole.used.weight.grad)
    assert model.unused.weight.grad.device == torch.device("cuda:0")


def test_data_parallel_needs_the_model_on_the_first_card():
    with pytest.raises(RuntimeError, match="module must have its parameters and buffers on device"):
        nn.DataParallel(WithLoss())(torch.randn(8, 2))


def test_a_model_split_over_cards_trains():
    first, second = nn.Linear(2, 2).to(1), nn.Linear(2, 1).to(2)
    parameters = [*first.parameters(), *second.parameters()]
    before = first.weight.clone()
    second(first(torch.ones(1, 2, device=1)).to(2)).sum().backward()
    nn.utils.clip_grad_norm_(parameters, 0.1)
    torch.optim.Adam(parameters).step()
    assert [parameter.grad.device.index for parameter in parameters] == [1, 1, 2, 2]
    assert not torch.equal(first.weight, before)
