"""DiLoCo on a GPU, where differences are quantized and mixed on the device."""

import pytest
import torch
from models import assert_same
from torch import nn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("wire", [None, "int8", "int4"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_on_the_gpu_ends_as_one_on_the_cpu(join, name, wire, dtype):
    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(7, 9, 3), nn.BatchNorm2d(9)).to(
            device, dtype, memory_format=torch.channels_last
        )
        inner = torch.optim.SGD(model.parameters(), lr=0.125)
        with join(model, inner=inner, session=name + device, every=6, fragments=2, overlap=2, wire=wire) as opt:
            while opt.round < 3:
                for parameter in model.parameters():
                    parameter.grad = torch.randn(parameter.shape).to(parameter)
                opt.step()
            assert {residual.device.type for residual in opt._replica._residuals.values()} <= {device}
            return model.cpu(), opt.session.digest()

    (on_gpu, gpus_digest), (on_cpu, cpus_digest) = train("cuda"), train("cpu")
    assert_same(on_gpu, on_cpu)
    assert gpus_digest == cpus_digest
