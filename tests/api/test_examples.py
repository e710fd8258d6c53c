"""The examples, and the code in the docs, run as a user would run them."""

import gzip
import hashlib
import importlib
import itertools
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import safetensors.numpy
from checkpoints import MINILM, RERANKER, by_transformers, from_hub, large, write_tiny
from helpers import PATIENCE, ROOT, assert_close, mpiexec, needs, run_python, small_cnn, unavailable

import fastops as fo


@pytest.fixture
def run_example(tmp_path):
    for module in "sklearn", "matplotlib", "tqdm":
        needs(module, in_this_process=False)

    def run(name, *arguments, launcher=(), status=0):
        command = [*launcher, sys.executable, ROOT / "examples" / name, *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400 * PATIENCE)
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    return run


@pytest.fixture
def example_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@pytest.fixture
def pretrained():
    try:
        return needs("huggingface_hub").hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except OSError as error:
        unavailable(f"cannot download ResNet-18: {error}")


def test_digits(run_example, tmp_path):
    assert float(re.search(r"held-out accuracy: ([\d.]+)%", run_example("digits.py"))[1]) >= 96
    assert (tmp_path / "results/digits.png").stat().st_size > 10_000


def test_tabular(run_example):
    output = run_example("tabular.py", "--data", "breast_cancer", "--epochs", "30")
    theirs, ours = map(float, re.findall(r"held-out accuracy ([\d.]+)%", output))
    assert ours > 90 and abs(ours - theirs) < 1.5


def test_forecast(run_example, tmp_path):
    *networks, linear = map(float, re.findall(r"held-out error ([\d.]+)", run_example("forecast.py", "--steps", "300")))
    assert len(networks) == 2 and max(networks) < linear / 2
    assert (tmp_path / "results/forecast.png").stat().st_size > 10_000


def test_graphs(run_example):
    output = run_example("graphs.py", "--steps", "500")
    error, baseline = map(float, re.search(r"held-out error ([\d.]+) .* gives ([\d.]+)", output).groups())
    assert error < baseline / 2 and "Warning" not in output


def test_gpt(run_example, tmp_path):
    line = "the quick brown fox jumps over the lazy dog\n"
    (tmp_path / "fox.txt").write_bytes(("\ufeff" + line * 50).replace("\n", "\r\n").encode())
    output = run_example("gpt.py", "fox.txt", "--steps", "25", "--temperature", "0.1", "--characters", "300")
    assert float(re.search(r"held out: ([\d.]+) bits a character, of 4.81", output)[1]) < 2
    assert "Warning" not in output
    (tmp_path / "fox.txt").write_bytes((line * 50).encode("utf-16"))
    assert "UTF-8" in run_example("gpt.py", "fox.txt", status=2)


def test_gpt_prints_letters_that_the_terminal_lacks(run_example, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    (tmp_path / "cafe.txt").write_text("caf\xe9 " * 300, encoding="utf-8")
    assert "caf\\xe9 caf" in run_example("gpt.py", "cafe.txt", "--steps", "1", "--characters", "5")


def test_gpts_cache_gives_the_logits_of_the_whole_text(example_module, rng):
    needs("tqdm")
    predict, ids = fo.freeze(example_module("gpt").GPT(11)), rng.integers(0, 11, (2, 20))
    expected, cache = predict(ids)[0], predict(ids[:, :3])[1]
    for place in range(3, 20):
        logits, cache = predict(ids[:, place : place + 1], cache)
        assert_close(logits[:, 0], expected[:, place], slack=5)


@pytest.mark.parametrize("name", ["model.safetensors", "model.onnx"])
def test_serve(run_example, tmp_path, name):
    needs("onnx"), needs("onnxruntime")
    fo.export(tmp_path / name, small_cnn(), np.zeros((2, 3, 12, 12)))
    output = run_example("serve.py", name, "--free", "7", "--seconds", "0.1")
    assert "input x: float32 (free, 3, 12, 12)" in output and "gives [(7, 5)]" in output and "gemm(7x432x20" in output
    assert float(re.search(r"difference from ONNX Runtime: (\S+)", output)[1]) < 1e-4
    assert re.search(r"fastops: [\d.]+ ms.*\nONNX Runtime: [\d.]+ ms", output)
    (tmp_path / name).write_bytes(b"")
    assert "Traceback" not in run_example("serve.py", name, status=1)


def test_search(run_example, tmp_path):
    needs("tokenizers"), from_hub(MINILM), from_hub(RERANKER)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/bread.txt").write_bytes("\ufeffFlour\r\n \r\nKnead the dough,\r\nand bake it.\r\n".encode())
    (tmp_path / "notes/sky.md").write_text("Jupiter is the largest planet.\n\n" + "and so on " * 200)
    output = run_example("search.py", "how do I make a loaf?", "notes", "--top", "1")
    assert "bread.txt:3" in output and "Knead the dough, and bake it." in output and "7 paragraphs of 2 files" in output
    (tmp_path / "notes/old.txt").write_bytes("café".encode("cp1252"))
    assert re.search("old.txt.*--encoding", run_example("search.py", "coffee", "notes", status=1))
    assert "Traceback" not in run_example("search.py", "coffee", "absent.txt", status=1)


@large
def test_entities(run_example, tmp_path):
    needs("tokenizers"), from_hub("dslim/bert-base-NER")
    (tmp_path / "news.txt").write_bytes("\ufeffAngela\r\nMerkel flew to Paris.\r\n\r\nSiemens paid.".encode())
    assert "[Angela\nMerkel|PER] flew to [Paris|LOC].\n\n[Siemens|ORG] paid." in run_example("entities.py", "news.txt")


def test_entities_reads_every_token_and_keeps_the_text(run_example, example_module, tmp_path):
    needs("tokenizers")
    from fastops import text

    labels = dict(enumerate(["O", "B-PER", "I-PER"]))
    folder = write_tiny(tmp_path / "tagger", "BertForTokenClassification", id2label=labels)
    content = "one a, bc " * 150 + "\n \nd e\n"  # several passages, of which the model takes 40 tokens at a time
    spans = sorted(example_module("entities").tagged_tokens(text.freeze(folder), content))
    assert "".join(content[start:end] for start, end, _ in spans) == "".join(content.split())
    (tmp_path / "text.txt").write_text(content)
    output = run_example("entities.py", "text.txt", "--model", folder)
    assert "|PER]" in output and content in re.sub(r"\[|\|PER]", "", output)
    (tmp_path / "text.txt").write_bytes("café".encode("cp1252"))
    assert "--encoding" in run_example("entities.py", "text.txt", "--model", folder, status=1)


def test_distill_text_quickly(run_example, tmp_path):
    needs("tokenizers"), from_hub(MINILM)
    words = [line.split() for line in ("cat dog pilot baker storm river judge", "sees eats paints follows hides fears")]
    lines = [" ".join(each) for each in itertools.product(words[0], words[1], words[0])]
    (tmp_path / "texts.txt").write_text("\n".join(lines))
    output = run_example("distill_text.py", "texts.txt", "--epochs", "3")
    teacher, untrained, *students = map(float, re.findall(r"cosine ([\d.]+)", output))
    assert teacher == 1 and len(students) == 2 and min(students) > untrained + 0.2
    from fastops import text

    saved = tmp_path / "results/student"
    assert len(text.load(saved).blocks) == 3
    assert_close(text.freeze(saved)(lines[:3]), by_transformers(saved, lines[:3], normalises=True), slack=3)


def test_custom_layer(run_example):
    output = run_example("custom_layer.py")
    assert float(re.search(r"step 300: loss ([\d.]+)", output)[1]) < 0.005
    assert "prelu: bs: 256, ic: 32" in output and "numpy(prelu" in output


def test_distill_quickly(run_example, example_module, tmp_path):
    if not example_module("fashion_mnist").DEBIAN_FOLDER.is_dir():
        unavailable("needs Debian's dataset-fashion-mnist")
    rows = re.findall(
        r"^(?:teacher|student).* 64 +[\d.]+ +([\d.]+)%$", run_example("distill.py", "--quick"), re.MULTILINE
    )
    assert len(rows) == 4 and min(map(float, rows)) > 45
    assert sorted(path.name for path in (tmp_path / "results").iterdir()) == ["distill_curves.png", "distill_fsp.png"]


def test_vae(run_example, example_module, tmp_path):
    if not example_module("fashion_mnist").DEBIAN_FOLDER.is_dir():
        unavailable("needs Debian's dataset-fashion-mnist")
    assert float(re.search(r"test loss ([\d.]+)", run_example("vae.py", "--epochs", "1"))[1]) < 270
    assert (tmp_path / "results/vae.png").stat().st_size > 10_000


def test_pinn(run_example, tmp_path):
    assert float(re.search(r"error ([\d.]+)%", run_example("pinn.py", "--steps", "8000"))[1]) < 10
    assert (tmp_path / "results/pinn.png").stat().st_size > 10_000


def test_ode(run_example, tmp_path):
    true, fitted = np.array(re.findall(r"true (\S+) +fitted (\S+)", run_example("ode.py")), float).T
    assert len(true) == 6 and np.abs(fitted / true - 1).max() < 0.2
    assert (tmp_path / "results/ode.png").stat().st_size > 10_000


def test_the_pinns_reference_solves_the_equation(example_module):
    needs("matplotlib"), needs("tqdm")
    pinn, h = example_module("pinn"), 1e-5
    x, t = (axis.ravel() for axis in np.meshgrid([-0.7, -0.02, 0.005, 0.3], [0.1, 0.5, 1]))
    u, left, right, before, after = (pinn.exact(x + a, t + b) for a, b in [(0, 0), (-h, 0), (h, 0), (0, -h), (0, h)])
    residual = (after - before + u * (right - left)) / (2 * h) - pinn.VISCOSITY * (left - 2 * u + right) / h**2
    assert np.abs(residual).max() < 1e-3
    assert_close(pinn.exact(x, 0 * t), -np.sin(np.pi * x))


@pytest.mark.parametrize("name", ["distill.py", "vae.py"])
def test_examples_say_how_to_get_their_data(run_example, tmp_path, name):
    assert "apt-get install dataset-fashion-mnist" in run_example(name, "--data", tmp_path, status=1)


def test_idx_files_download_and_read(example_module, tmp_path, monkeypatch):
    data, files = example_module("fashion_mnist"), {}
    for name in data.FILES:
        array = np.full((2, 3, 3) if "images" in name else 2, 163 if "images" in name else 7, np.uint8)
        content = gzip.compress(bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes())
        (tmp_path / f"{name}.gz").write_bytes(content)
        files[name] = hashlib.md5(content).hexdigest()
    monkeypatch.setattr(data, "PUBLISHER", tmp_path.as_uri() + "/")
    with pytest.raises(ValueError, match="checksum"):
        data.load(tmp_path / "copy", may_download=True)
    monkeypatch.setattr(data, "FILES", files)
    (images, labels), _ = data.load(tmp_path / "copy", may_download=True)
    assert np.array_equal(images, np.ones((2, 1, 3, 3))) and labels.tolist() == [7, 7]
    (tmp_path / "copy" / name).write_bytes(gzip.decompress(content)[:-1])
    with pytest.raises(ValueError, match="not a whole IDX file"):
        data.load(tmp_path / "copy")


@pytest.fixture
def serve():
    """Starts a server on this machine that promises `promised` bytes of every file and sends `content`."""
    servers = []

    def start(content, promised):
        class Handler(BaseHTTPRequestHandler):
            def do_HEAD(self):
                self.send_response(200)
                for name, value in ("Content-Length", promised), ("ETag", '"abc"'), ("X-Repo-Commit", "0" * 40):
                    self.send_header(name, str(value))
                self.end_headers()

            def do_GET(self):
                self.do_HEAD()
                self.wfile.write(content)

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever).start()
        return f"http://127.0.0.1:{servers[-1].server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_a_data_download_that_breaks_off_is_an_os_error(example_module, serve, tmp_path, monkeypatch):
    data = example_module("fashion_mnist")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(data, "PUBLISHER", serve(b"half", 8) + "/")
    with pytest.raises(OSError, match="broke off"):
        data.load(tmp_path, may_download=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("content", "promised"), [(b"", 99), (b"<html>Sign in to use this network</html>", 40)])
def test_classify_explains_a_broken_download(run_example, serve, tmp_path, monkeypatch, content, promised):
    needs("huggingface_hub", in_this_process=False), needs("PIL", in_this_process=False)
    variables = dict(
        HF_ENDPOINT=serve(content, promised), HF_HOME=tmp_path, HF_HUB_CACHE=tmp_path, no_proxy="127.0.0.1"
    )
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    output = run_example("classify.py", "photo.jpg", status=1)
    assert "cannot get the model" in output and "Traceback" not in output


def test_distributed_resumes_to_the_same_bits(run_example, tmp_path):
    run_example("distributed.py", "--epochs", "3", "--checkpoint", "whole", launcher=mpiexec(2))
    run_example("distributed.py", "--epochs", "1", "--checkpoint", "broken", launcher=mpiexec(2))
    output = run_example("distributed.py", "--epochs", "3", "--checkpoint", "broken", launcher=mpiexec(2))
    assert "ranks: 2" in output and "resuming after epoch 1" in output
    whole, broken = (safetensors.numpy.load_file(tmp_path / name) for name in ("whole", "broken"))
    assert all(np.array_equal(whole[key], broken[key]) for key in whole)


def test_classify_takes_colour_grey_and_alpha(run_example, pretrained, tmp_path):
    from PIL import Image
    from sklearn.datasets import load_sample_image

    photo = Image.fromarray(load_sample_image("china.jpg"))
    for name, mode in ("colour.jpg", "RGB"), ("grey.png", "L"), ("alpha.png", "RGBA"):
        photo.convert(mode).save(tmp_path / name)
    Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    (tmp_path / "text.png").write_text("no photo")
    output = run_example("classify.py", "colour.jpg", "alpha.png", "text.png", "grey.png", "deep.png", status=1)
    answers = dict(re.findall(r"^(\S+)\n((?:  .*%.*\n){5})", output, re.MULTILINE))
    assert len(answers) == 4 and "text.png: cannot read it" in output
    assert answers["grey.png"] == answers["deep.png"] and all("palace" in answer for answer in answers.values())


def test_resnet18_logits_match_pytorch(example_module, pretrained, rng):
    torch = needs("torch")
    from safetensors.torch import load_file

    w, F, x = load_file(pretrained), torch.nn.functional, rng.normal(size=(2, 3, 224, 224)).astype(np.float32)

    def unit(x, conv, norm, stride):
        x = F.conv2d(x, w[f"{conv}.weight"], None, stride, w[f"{conv}.weight"].shape[2] // 2)
        return F.batch_norm(x, *(w[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias")))

    h = F.max_pool2d(unit(torch.tensor(x), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for at in [f"layer{stage}.{block}." for stage in (1, 2, 3, 4) for block in (0, 1)]:
        halves = f"{at}downsample.0.weight" in w
        body = unit(unit(h, at + "conv1", at + "bn1", 1 + halves).relu(), at + "conv2", at + "bn2", 1)
        h = (body + (unit(h, at + "downsample.0", at + "downsample.1", 2) if halves else h)).relu()
    expected, model = (
        F.linear(h.mean((2, 3)), w["fc.weight"], w["fc.bias"]),
        example_module("classify").pretrained_resnet18(),
    )
    assert_close(fo.freeze(model)(x), expected)
    assert_close(model.eval()(x), expected)


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")] if snippets(page)],
    ids=lambda page: page.name,
)
def test_the_code_in_the_docs_runs(page, request):
    """A page's python blocks are one program."""
    code = "\n".join(snippets(page))
    for module in "torch", "safetensors", "huggingface_hub", "threadpoolctl", "sklearn", "onnx":
        if module in code:
            needs(module, in_this_process=False)
    if "import text" in code:
        needs("tokenizers"), from_hub(MINILM), from_hub(RERANKER)
    if "hf_hub_download" in code:
        request.getfixturevalue("pretrained")
    run_python(code, env={"PYTHONPATH": str(ROOT / "examples")}, launcher=mpiexec(2) if "DataParallel" in code else ())


def test_the_reference_page_and_docstrings_cover_every_name():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    for name in set(fo.__all__) - {"__version__"}:
        assert re.search(rf"\b{name}\b", page) and getattr(fo, name).__doc__, name
