"""Float32 on the GPU, TF32 off on both sides, from an image on the device to a result on the host.

Runs where there is a GPU, and torchvision is installed.
"""

import pytest
from safetensors.numpy import save_file

import gpugraph as gg
from gpugraph import fluid
from gpugraph.backends import cuda
from tests.support import assert_close, normal

if cuda.emulating() or not cuda.device_count():
    pytest.skip("needs a GPU", allow_module_level=True)
torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")

torch.backends.cudnn.allow_tf32 = False
torch.backends.cudnn.benchmark = True


@pytest.fixture
def twins(name, tmp_path):
    """The network in both frameworks, in eval, with the same weights; and a guard for the test."""
    torch.manual_seed(0)
    peer = getattr(torchvision.models, name)().cuda()
    with torch.no_grad():
        for _ in range(30):  # gives the batch norms real statistics
            peer(torch.randn(8, 3, 224, 224, device="cuda"))
    weights = {key: value.cpu().numpy() for key, value in peer.state_dict().items()}
    save_file(weights, tmp_path / "model.safetensors")
    with gg.guard(gg.CUDAPlace(0)):
        model = getattr(gg.models, name)(pretrained=tmp_path)
        model.eval()
        yield model, peer.eval()


def images(batch):
    array = normal(batch, 3, 224, 224)
    return gg.to_variable(array), torch.from_numpy(array).cuda()


def graphed(peer, x):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = peer(x)

    def replay():
        graph.replay()
        return out.cpu()

    return replay


@pytest.mark.parametrize("batch", [1, 32], ids=["batch 1", "batch 32"])
@pytest.mark.parametrize("name", ["resnet50", "mobilenet_v2"])
def test_gpu_compiled(race, twins, batch):
    (model, peer), (x, y) = twins, images(batch)
    fast = gg.compile(model)
    with torch.no_grad():
        assert_close(fast(x).numpy(), peer(y).cpu().numpy(), 1e-4)
        peers = {"PyTorch eager": lambda: peer(y).cpu(), "PyTorch CUDA graph": graphed(peer, y)}
        race(lambda: fast(x).numpy(), peers)


@pytest.mark.parametrize("name", ["resnet50"])
def test_gpu_eager(race, twins):
    (model, peer), (x, y) = twins, images(1)
    with torch.no_grad(), gg.no_grad():
        assert_close(model(x).numpy(), peer(y).cpu().numpy(), 1e-4)
        race(lambda: model(x).numpy(), {"PyTorch eager": lambda: peer(y).cpu()})


@pytest.mark.parametrize("name", ["resnet50"])
def test_gpu_training_step(race, twins):
    (model, peer), (x, y) = twins, images(32)
    model.train()
    peer.train()
    labels = fluid.layers.zeros([32, 1], "int64"), torch.zeros(32, dtype=torch.int64).cuda()
    optimizer = fluid.optimizer.Momentum(1e-4, 0.9, model.parameters())
    peer_optimizer = torch.optim.SGD(peer.parameters(), 1e-4, 0.9)

    def ours():
        loss = fluid.layers.mean(fluid.layers.softmax_with_cross_entropy(model(x), labels[0]))
        loss.backward()
        optimizer.minimize(loss)
        model.clear_gradients()
        return float(loss)

    def theirs():
        loss = torch.nn.functional.cross_entropy(peer(y), labels[1])
        loss.backward()
        peer_optimizer.step()
        peer_optimizer.zero_grad()
        return loss.item()

    for _ in range(2):
        assert ours() == pytest.approx(theirs(), rel=1e-3)
    race(ours, {"PyTorch eager": theirs})
