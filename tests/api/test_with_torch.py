"""Agreement with PyTorch, which API parity is defined by."""

import re

import numpy as np
import pytest
from helpers import assert_close, assert_same_state, batches, needs, randomise, train

import fastops as fo

torch = needs("torch")
nn, F = torch.nn, torch.nn.functional

PAIRS = [
    (lambda: fo.FC(9, 5, in_num_col_dims=-1), lambda: nn.Linear(9, 5)),
    (lambda: fo.Conv2d(6, 4, (3, 2), (2, 1), (2, 0), (1, 3), 2),
     lambda: nn.Conv2d(6, 4, (3, 2), (2, 1), (2, 0), (1, 3), 2)),
    (lambda: fo.Conv2d(6, 12, 3, 2, 1, groups=6), lambda: nn.Conv2d(6, 12, 3, 2, 1, groups=6)),
    (lambda: fo.MaxPool2d(3, 2, 1, ceil_mode=True), lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
    (lambda: fo.MaxPool2d(2, 3, ceil_mode=True), lambda: nn.MaxPool2d(2, 3, ceil_mode=True)),
    (lambda: fo.AvgPool2d(3, 2, 1, ceil_mode=True), lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True)),
    (lambda: fo.AvgPool2d(4, 3, 2, count_include_pad=False), lambda: nn.AvgPool2d(4, 3, 2, count_include_pad=False)),
    (fo.GlobalAvgPool2d, lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())),
    (lambda: fo.BatchNorm(6, 1e-3, 0.3), lambda: nn.BatchNorm2d(6, 1e-3, 0.3)),
    (lambda: fo.BatchNorm(6, momentum=None), lambda: nn.BatchNorm2d(6, momentum=None)),
    (lambda: fo.BatchNorm(6).eval(), lambda: nn.BatchNorm2d(6).eval()),
    (lambda: fo.LayerNorm(9), lambda: nn.LayerNorm(9)),
    (lambda: fo.LRN(4, 0.5, 0.6, 2), lambda: nn.LocalResponseNorm(4, 0.5, 0.6, 2)),
    (lambda: fo.Softplus(3, 1), lambda: nn.Softplus(3, 1)),
    (lambda: fo.ELU(0.5), lambda: nn.ELU(0.5)),
    (lambda: fo.Softmax(1), lambda: nn.Softmax(1)),
    (fo.GELU, nn.GELU), (fo.Tanh, nn.Tanh), (fo.Sigmoid, nn.Sigmoid), (fo.ReLU, nn.ReLU), (fo.Flatten, nn.Flatten),
]  # fmt: skip


def twin_of(ours, theirs):
    theirs.double().load_state_dict({key: torch.tensor(array) for key, array in ours.state_dict().items()})
    assert list(theirs.state_dict()) == list(ours.state_dict())
    return theirs


@pytest.mark.parametrize(("make_ours", "make_theirs"), PAIRS)
def test_layers(isa, dtype, rng, make_ours, make_theirs):
    ours = make_ours()
    ours.dtype = dtype
    theirs, x = twin_of(randomise(ours, rng), make_theirs()), rng.normal(size=(3, 6, 8, 9)).astype(dtype)
    their_x = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    y, their_y = ours(x), theirs(their_x)
    dy = rng.normal(size=y.shape).astype(dtype)
    their_y.backward(torch.tensor(dy).double())
    assert_close(y, their_y.detach())
    assert_close(ours.backward(dy), their_x.grad)
    for p, q in zip(ours.parameters(), theirs.parameters()):
        assert_close(p.grad, q.grad)
    for key, array in ours.state_dict().items():
        assert_close(array, theirs.state_dict()[key])


def test_losses(rng):
    x, other, weight, labels = (
        *map(torch.tensor, (*rng.normal(size=(2, 6, 4)), rng.uniform(1, 2, 4))),
        torch.tensor([0, 3, 1, 1, 2, 3]),
    )
    options = dict(weight=weight, ignore_index=1, label_smoothing=0.1)
    cases = [
        (fo.cross_entropy(x, labels, **options), lambda x: F.cross_entropy(x, labels, **options)),
        (fo.mse_loss(x, other), lambda x: F.mse_loss(x, other)),
        (
            fo.bce_with_logits(x, other.sigmoid(), pos_weight=weight),
            lambda x: F.binary_cross_entropy_with_logits(x, other.sigmoid(), pos_weight=weight),
        ),
        (
            fo.kd_loss(x, other),
            lambda x: 16 * F.kl_div((x / 4).log_softmax(1), (other / 4).softmax(1), reduction="batchmean"),
        ),
    ]
    for (value, grad), loss in cases:
        assert_close(value, loss(x))
        assert_close(grad, torch.func.grad(loss)(x))


def test_fsp_loss_pools_as_adaptive_max_pool2d(rng):
    x, y, teacher = rng.normal(size=(2, 3, 7, 10)), rng.normal(size=(2, 3, 3, 4)), rng.normal(size=(2, 3, 2, 2))

    def loss(x):
        matrix = torch.einsum("nchw,ndhw->ncd", F.adaptive_max_pool2d(x, (3, 4)), torch.tensor(y)) / 12
        return F.mse_loss(matrix, torch.tensor(fo.fsp(teacher, teacher)))

    value, (dx, _) = fo.fsp_loss((x, y), (teacher, teacher))
    assert_close(value, loss(torch.tensor(x)))
    assert_close(dx, torch.func.grad(loss)(torch.tensor(x)))


def networks():
    ours = fo.Sequential(
        fo.Conv2d(3, 8, 3, bias=False), fo.BatchNorm(8), fo.ReLU(), fo.MaxPool2d(2), fo.Flatten(), fo.FC(200, 16),
        fo.Softplus(), fo.FC(16, 5), dtype=np.float64,
    )  # fmt: skip
    theirs = nn.Sequential(
        nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(200, 16),
        nn.Softplus(threshold=100), nn.Linear(16, 5),
    )  # fmt: skip
    return ours, theirs


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", dict(lr=0.05, momentum=0.9, weight_decay=0.01, nesterov=True)),
        ("Adam", dict(weight_decay=0.1)),
        ("AdamW", dict(lr=0.01)),
    ],
)
def test_training_follows_step_for_step(name, options):
    ours, theirs = networks()
    optimizer, losses = getattr(torch.optim, name)(twin_of(ours, theirs).parameters(), **options), []
    for x, labels in batches(30):
        optimizer.zero_grad()
        loss = F.cross_entropy(theirs(torch.tensor(x)), torch.tensor(labels))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(
        train(ours, getattr(fo, name)(ours.parameters(), **options), batches(30)), losses, rtol=1e-10
    )


@pytest.mark.parametrize("stored", ["float32", "float16", "bfloat16"])
def test_files_go_both_ways(tmp_path, stored):
    from safetensors.torch import load_file, save_file

    ours, theirs = networks()
    save_file(theirs.to(getattr(torch, stored)).state_dict(), tmp_path / "theirs")
    fo.load(tmp_path / "theirs", ours)
    for key, tensor in theirs.state_dict().items():
        assert np.array_equal(ours.state_dict()[key], tensor.double())
    train(ours, fo.Adam(ours.parameters()), batches(2))
    fo.save(tmp_path / "ours", ours)
    theirs.double().load_state_dict(load_file(tmp_path / "ours"))
    x = batches(1)[0][0]
    assert_close(ours.eval()(x), theirs.eval()(torch.tensor(x)).detach())
    torch.save(theirs.state_dict(), tmp_path / "model.pt")
    with pytest.raises(ValueError, match="never unpickles"):
        fo.load(tmp_path / "model.pt", ours)


def assert_same_weights(ours, theirs):
    assert_same_state(ours.state_dict(), {key: tensor.numpy() for key, tensor in theirs.state_dict().items()})


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_advice_for_pt_files_works(tmp_path, monkeypatch, wrapped):
    import safetensors.torch

    monkeypatch.chdir(tmp_path)
    theirs = nn.Sequential(nn.Conv2d(3, 3, 2), nn.Conv2d(3, 3, 2)).to(memory_format=torch.channels_last)
    theirs[1].bias = theirs[0].bias
    torch.save({"epoch": 7, "state_dict": theirs.state_dict()} if wrapped else theirs.state_dict(), "model.pt")
    ours = fo.Sequential(fo.Conv2d(3, 3, 2), fo.Conv2d(3, 3, 2))
    with pytest.raises(ValueError) as caught:
        fo.load("model.pt", ours)
    advice = re.search(r"with PyTorch: (.*)\. With Paddle", str(caught.value))[1]
    exec(advice, dict(torch=torch, safetensors=safetensors, path="model.pt"))
    fo.load("model.safetensors", ours)
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("shard_bytes", [None, 70, 10**6])
def test_tied_and_sharded_weights(tmp_path, shard_bytes):
    from safetensors.torch import save_model

    theirs, ours = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))), fo.Sequential(*(fo.FC(4, 4) for _ in range(3)))
    theirs[2].weight = theirs[0].weight
    if shard_bytes:
        needs("huggingface_hub").save_torch_model(theirs, tmp_path, max_shard_size=shard_bytes)
        assert (len(list(tmp_path.iterdir())) > 2) == (shard_bytes == 70)
    else:
        save_model(theirs, str(tmp_path / "model.safetensors"))
    fo.load(tmp_path, ours)
    assert_same_weights(ours, theirs)


def test_hugging_faces_loader_opens_our_file(tmp_path):
    ours, theirs = networks()
    fo.save(tmp_path / "model.safetensors", ours)
    needs("huggingface_hub").load_torch_model(theirs.double(), tmp_path, strict=True)
    assert_same_weights(ours, theirs)


def torch_step(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = parameter.detach().cos()
    optimizer.step()


def our_step(optimizer, parameter):
    parameter.grad = np.cos(parameter.data)
    optimizer.step()


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {}), ("SGD", dict(momentum=0.9, weight_decay=0.1)), ("Adam", dict(weight_decay=0.1)), ("AdamW", {})],
)
def test_optimizer_state_goes_both_ways(rng, name, options, steps):
    weight = nn.Parameter(torch.tensor(rng.normal(size=(2, 3))))
    theirs = getattr(torch.optim, name)([("weight", weight)], 0.1, foreach=True, **options)
    torch.optim.lr_scheduler.OneCycleLR(theirs, 0.5, total_steps=9)  # it leaves notes in the group
    for _ in range(steps):
        torch_step(theirs)
    parameter = fo.Parameter(weight.detach().numpy())
    ours = getattr(fo, name)([parameter], 9)
    ours.load_state_dict(theirs.state_dict())
    torch_step(theirs), our_step(ours, parameter)
    assert_close(parameter.data, weight.detach())

    state, theirs = ours.state_dict(), getattr(torch.optim, name)([weight], 9)
    state["state"] = {i: {k: torch.tensor(a) for k, a in arrays.items()} for i, arrays in state["state"].items()}
    theirs.load_state_dict(state)
    torch_step(theirs), our_step(ours, parameter)
    assert_close(parameter.data, weight.detach())


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(
    ("theirs", "options", "ours", "message"),
    [
        ("Adam", dict(amsgrad=True), "Adam", "amsgrad=True"),
        ("AdamW", dict(maximize=True, amsgrad=True), "AdamW", "amsgrad=True, maximize=True"),
        ("SGD", dict(maximize=True), "SGD", "maximize=True"),
        ("SGD", dict(momentum=0.9, dampening=0.5), "SGD", "dampening=0.5"),
        ("AdamW", {}, "Adam", "decoupled_weight_decay=True.*into AdamW"),
        ("Adam", dict(weight_decay=0.1, decoupled_weight_decay=True), "Adam", "into AdamW"),
        ("Adam", dict(weight_decay=0.1), "AdamW", "decoupled_weight_decay=False.*into Adam$"),
        ("NAdam", {}, "Adam", "momentum_decay"),
        ("RAdam", {}, "Adam", "RAdam"),
        ("Adamax", {}, "Adam", "Adamax"),
        ("Muon", {}, "SGD", "ns_steps"),
        ("RMSprop", dict(momentum=0.9), "SGD", "nesterov"),
    ],
)
def test_options_that_would_be_dropped_are_refused_by_name(theirs, options, ours, message, steps):
    theirs = getattr(torch.optim, theirs)([nn.Parameter(torch.ones(2, 2))], **options)
    for _ in range(steps):
        torch_step(theirs)
    ours = getattr(fo, ours)([fo.Parameter(np.ones((2, 2)))], 9)
    before = ours.state_dict()
    with pytest.raises(ValueError, match=message):
        ours.load_state_dict(theirs.state_dict())
    assert ours.state_dict() == before
