"""Weights to and from real PaddlePaddle, in a process of its own: it and PyTorch do not share one well."""

from helpers import needs, run_python

from fastops._core import native


def test_weights_convert_both_ways():
    needs("paddle", in_this_process=False)
    run_python("""
        import numpy as np, paddle, pytest, fastops as fo
        from paddle import nn
        from helpers import assert_close, randomise

        def networks():
            ours = fo.Sequential(
                fo.Conv2d(4, 6, (3, 2), groups=2), fo.BatchNorm(6), fo.ReLU(),
                fo.AvgPool2d(3, 2, 1, count_include_pad=False), fo.LayerNorm((3, 4)), fo.Flatten(),
                fo.Sequential(fo.FC(72, 9), fo.Softplus(), fo.FC(9, 9)), fo.BatchNorm(9),
                fo.LayerNorm(9), fo.FC(9, 9, bias=False),
            )
            theirs = nn.Sequential(
                nn.Conv2D(4, 6, (3, 2), groups=2), nn.BatchNorm2D(6), nn.ReLU(), nn.AvgPool2D(3, 2, 1),
                nn.LayerNorm([3, 4]), nn.Flatten(), nn.Sequential(nn.Linear(72, 9), nn.Softplus(), nn.Linear(9, 9)),
                nn.BatchNorm1D(9), nn.LayerNorm(9), nn.Linear(9, 9, bias_attr=False),
            )
            return ours.eval(), theirs

        paddle.seed(0)
        rng = np.random.default_rng(0)
        x = rng.normal(size=(5, 4, 8, 8)).astype(np.float32)

        ours, theirs = networks()
        optimizer = paddle.optimizer.SGD(0.1, parameters=theirs.parameters())
        for _ in range(3):  # so that statistics and scales leave their initial values
            theirs(paddle.to_tensor(x)).square().mean().backward()
            optimizer.step()
        theirs.eval()
        paddle.save(theirs.state_dict(), "model.pdparams")
        ours.convert_weights_from_paddle(paddle.load("model.pdparams", return_numpy=True, keep_name_table=True))
        assert_close(ours(x), theirs(paddle.to_tensor(x)).numpy(), slack=3)
        with pytest.raises(ValueError, match="never unpickles"):
            fo.load("model.pdparams", ours)

        rounded = {key: tensor.astype("bfloat16") for key, tensor in theirs.state_dict().items()}
        paddle.save(rounded, "model.pdparams")
        paddle.save(rounded, "model.safetensors", safetensors=True)
        with pytest.raises(ValueError, match="framework='paddle'"):
            fo.load("model.safetensors", ours)
        from_pickle, from_safetensors = networks()[0], networks()[0]
        from_pickle.convert_weights_from_paddle(paddle.load("model.pdparams", return_numpy=True))
        fo.load("model.safetensors", from_safetensors, framework="paddle")
        for loaded in from_pickle, from_safetensors:
            for key, array in loaded.convert_weights_to_paddle().items():
                assert np.array_equal(array, rounded[key].astype("float32").numpy())

        ours, theirs = networks()
        assert theirs.set_state_dict(randomise(ours, rng).convert_weights_to_paddle()) == ([], [])
        theirs.eval()
        assert_close(ours(x), theirs(paddle.to_tensor(x)).numpy(), slack=3)
    """)


def test_the_other_layers_convert_both_ways():
    needs("paddle", in_this_process=False)
    run_python("""
        import numpy as np, paddle, fastops as fo
        from paddle import nn
        from helpers import assert_close, leaves, randomise

        rng = np.random.default_rng(0)
        rows, images = (rng.normal(size=shape).astype(np.float32) for shape in [(3, 4, 4), (3, 4, 5, 5)])
        for make_ours, make_theirs, x in [
            (lambda: fo.Embedding(4, 4), lambda: nn.Embedding(4, 4), rng.integers(0, 4, (2, 3))),
            (lambda: fo.Conv1d(4, 4, 2, padding="same"), lambda: nn.Conv1D(4, 4, 2, padding="same"), rows),
            (lambda: fo.ConvTranspose2d(4, 4, 3, groups=2), lambda: nn.Conv2DTranspose(4, 4, 3, groups=2), images),
            (lambda: fo.GroupNorm(2, 4), lambda: nn.GroupNorm(2, 4), images),
            (lambda: fo.LSTM(4, 4, 2, batch_first=True), lambda: nn.LSTM(4, 4, 2), rows),
            (lambda: fo.LSTM(4, 5, 2, bidirectional=True), lambda: nn.LSTM(4, 5, 2, "bidirect", True), rows),
            (lambda: fo.LSTM(4, 5, 2, proj_size=3), lambda: nn.LSTM(4, 5, 2, time_major=True, proj_size=3), rows),
            (lambda: fo.TransformerEncoderLayer(4, 2, 7, 0, batch_first=True),
             lambda: nn.TransformerEncoderLayer(4, 2, 7, 0), rows),
            (lambda: fo.GRU(4, 4, 2, bidirectional=True), lambda: nn.GRU(4, 4, 2, "bidirect", True), rows),
        ]:
            for from_paddle in True, False:
                ours, theirs = randomise(make_ours(), rng), make_theirs()
                if from_paddle:
                    ours.convert_weights_from_paddle({key: t.numpy() for key, t in theirs.state_dict().items()})
                else:
                    assert theirs.set_state_dict(ours.convert_weights_to_paddle()) == ([], [])
                for y, expected in zip(leaves(ours(x)), leaves(theirs(paddle.to_tensor(x))), strict=True):
                    assert_close(y, expected.numpy(), slack=3)
    """)


def test_the_differences_that_the_docs_list():
    needs("paddle", in_this_process=False)
    run_python("""
        import numpy as np, paddle, pytest, fastops as fo
        x, ours, theirs = np.float32([[1], [3]]), fo.BatchNorm(1, momentum=1), paddle.nn.BatchNorm1D(1, momentum=0.0)
        ours(x), theirs(paddle.to_tensor(x))
        assert (ours.running_var.item(), theirs._variance.item()) == (2, 1)

        logits, labels = np.zeros((2, 2), np.float32), np.array([0, -100])
        loss = paddle.nn.functional.cross_entropy(paddle.to_tensor(logits), paddle.to_tensor(labels))
        assert fo.cross_entropy(logits, labels)[0] == pytest.approx(2 * loss.item())

        x = np.ones((1, 1, 3, 3), np.float32)
        assert fo.MaxPool2d(2, 2, 1, ceil_mode=True)(x).shape[2] == 2
        assert paddle.nn.MaxPool2D(2, 2, 1, ceil_mode=True)(paddle.to_tensor(x)).shape[2] == 3

        ours, theirs = fo.Embedding(2, 1, 0), paddle.nn.Embedding(2, 1, 0)
        ours.weight.data = x[0, 0, :2, :1]
        theirs.set_state_dict(ours.convert_weights_to_paddle())
        assert (ours([0]).item(), theirs(paddle.to_tensor([0])).item()) == (1, 0)
    """)


def test_show_config_names_paddle_as_the_cause_of_one_thread():
    needs("paddle", in_this_process=False)

    def config(imports):
        return run_python(f"import {imports}; fastops.show_config()", env={"OMP_NUM_THREADS": None}).stdout

    assert ("importing Paddle sets to 1" in config("paddle, fastops")) == bool(native.openmp_version())
    assert config("fastops, paddle") == config("fastops")
