"""Libraries that were written for ONNX Runtime, and quantised files, on it and on `fastops.onnxruntime`.

Each job is timed in a fresh process from the opening of its model, planning included. Both must give the same answers.
As a script without arguments it only checks that, on less data.
"""

import importlib
import importlib.metadata
import json
import re
import statistics
import subprocess
import sys
import sysconfig
import time
import wave
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
import texts

RUNTIMES = "fastops.onnxruntime", "onnxruntime"
VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
RATE, CHUNK = 16_000, 512  # samples of a second, and of one call of silero-vad
Run = Callable[[], Any]  # gives text and numbers, in lists


class Setting(NamedTuple):
    runtime: Any
    threads: int
    share: float  # of the data

    def count(self, whole: int) -> int:
        return max(round(whole * self.share), 3)

    def glosses(self, whole: int, each: int = 1) -> list[str]:
        return texts.Load(self.count(whole), whole, each).calls()[0]

    def session(self, path: str, threads: int = 0) -> Any:
        options = self.runtime.SessionOptions()
        options.intra_op_num_threads = threads or self.threads
        return self.runtime.InferenceSession(path, options)


def _magika(s: Setting) -> Run:
    from magika import Magika

    files = [path for path in Path(sysconfig.get_path("stdlib")).glob("*/*.*") if path.is_file()]
    files = Random(0).sample(sorted(files), min(s.count(1000), len(files)))
    return lambda: [str(result.output.label) for result in Magika().identify_paths(files)]


def _rapidocr(s: Setting) -> Run:
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    rng, lines, pages = Random(0), iter(texts.Load(400, 400).calls()[0]), []
    for _ in range(s.count(20)):
        pages.append(page := Image.new("RGB", (rng.randrange(700, 1100), rng.randrange(400, 800)), "white"))
        for top in range(20, page.height - 40, 48):
            line = next(lines)[: rng.randrange(15, 55)]
            ImageDraw.Draw(page).text((20, top), line, "black", ImageFont.load_default(24))

    def run() -> Any:
        read = RapidOCR(params={"Global.log_level": "error"})
        return [read(np.asarray(page)).txts for page in pages]

    return run


def _voice_path() -> str:
    from huggingface_hub import hf_hub_download

    hf_hub_download(VOICE[0], VOICE[1] + ".json")
    return hf_hub_download(*VOICE)


def _spoken(path: str, sentences: list[str]) -> list[np.ndarray]:
    """Without noise, so that runtimes can be compared."""
    from piper import PiperVoice, SynthesisConfig

    voice, plain = PiperVoice.load(path), SynthesisConfig(noise_scale=0.0, noise_w_scale=0.0)
    return [chunk.audio_float_array for sentence in sentences for chunk in voice.synthesize(sentence, plain)]


def _piper(s: Setting) -> Run:
    importlib.import_module("piper")
    path, sentences = _voice_path(), s.glosses(100)
    return lambda: [[len(audio), *audio[5000:5020].tolist()] for audio in _spoken(path, sentences)]


def _speech(seconds: int) -> np.ndarray:
    with wave.open(str(texts.CACHE / "speech.wav")) as file:
        return np.resize(np.frombuffer(file.readframes(file.getnframes()), "<i2"), seconds * RATE) / np.float32(2**15)


def _write_speech(path: Path) -> None:
    """Piper's, with pauses."""
    from scipy.signal import resample_poly

    parts = [np.pad(audio, 8000) for audio in _spoken(_voice_path(), texts.Load(12, 12).calls()[0])]
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((resample_poly(np.concatenate(parts), RATE, 22_050) * 2**14).astype("<i2").tobytes())


def _silero(s: Setting) -> Run:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    audio = torch.from_numpy(_speech(s.count(600)))
    return lambda: [str(each) for each in get_speech_timestamps(audio, load_silero_vad(onnx=True))]


def _silero_chunks(s: Setting) -> Run:
    path = importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    audio = _speech(s.count(600))

    def run() -> Any:
        session, state, rate, chances = s.session(str(path), 1), np.zeros((2, 1, 128), np.float32), np.array(RATE), []
        for start in range(64, len(audio) - CHUNK, CHUNK):  # each comes with the end of the one before
            chance, state = session.run(None, dict(input=audio[None, start - 64 : start + CHUNK], state=state, sr=rate))
            chances.append(chance)
        return np.ravel(chances[:1000]).tolist()

    return run


def _fastembed(s: Setting) -> Run:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    TextEmbedding.add_custom_model(texts.ONNX_EXPORT, PoolingType.MEAN, True, ModelSource(texts.ONNX_EXPORT), 384)
    folder, corpus = texts.onnx_folder(), s.glosses(3000) + s.glosses(300, 8)

    def run() -> Any:
        vectors = [*TextEmbedding(texts.ONNX_EXPORT, specific_model_path=folder).embed(corpus)]
        return [vector[:4].tolist() for vector in vectors]

    return run


def _minilm(s: Setting, name: str = "model_quantized") -> Run:
    folder, calls = texts.onnx_folder(), texts.Load(s.count(1600), 16).calls() + texts.Load(s.count(400), 1).calls()

    def run() -> Any:
        session = s.session(f"{folder}/onnx/{name}.onnx")
        embed = texts.padding(folder, [x.name for x in session.get_inputs()], lambda feed: session.run(None, feed)[0])
        return np.concatenate([embed(each) for each in calls])[::4].tolist()

    return run


def _resnet(name: str) -> Callable[[Setting], Run]:
    def job(s: Setting) -> Run:
        photos, rng = np.load(texts.CACHE / "photos.npy")[48:], Random(0)
        batches = [photos[rng.sample(range(48), rng.choice([1, 1, 2, 4, 8]))] for _ in range(s.count(150))]

        def run() -> Any:
            session = s.session(str(texts.CACHE / f"resnet-50-{name}.onnx"))
            return np.concatenate([session.run(None, {"pixel_values": x})[0] for x in batches])[:64].tolist()

        return run

    return job


def _write_resnets() -> None:
    """By ONNX Runtime's static quantiser: with its defaults, and as is fastest for it. It sees other crops."""
    import trained
    from onnxruntime import quantization

    photos = np.concatenate([x for x, _ in trained.photos((16, 3, 224, 224), "float32")])
    texts.in_own_process("export_resnet", plain := str(texts.CACHE / "resnet-50-float.onnx"))
    for name, settings in dict(
        default={}, unsigned=dict(per_channel=True, activation_type=quantization.QuantType.QUInt8)
    ).items():
        feeds = ({"pixel_values": x[None]} for x in photos[:48])
        reader = type("Reader", (), {"get_next": lambda _, feeds=feeds: next(feeds, None)})()
        quantization.quantize_static(plain, texts.CACHE / f"resnet-50-{name}.onnx", reader, **settings)
    np.save(texts.CACHE / "photos.npy", photos)


class Job(NamedTuple):
    prepare: Callable[[Setting], Run]
    in_floats: Callable[[Setting], Run] | None = None  # the same job, where its file is quantised


CLIENTS = {
    "magika on 1,000 files": Job(_magika),
    "rapidocr on 20 pages": Job(_rapidocr),
    "silero-vad on ten minutes of speech": Job(_silero),
    "piper on 100 glosses": Job(_piper),
    "fastembed on 3,000 glosses and 300 paragraphs": Job(_fastembed),
}
FILES = {
    "silero-vad's file, 18,749 chunks of 512 samples": Job(_silero_chunks),
    "Quantised MiniLM, 100 requests of 16 glosses and 400 of one": Job(_minilm, lambda s: _minilm(s, "model")),
    "Quantised ResNet-50, 150 batches of 1 to 8 photos": Job(_resnet("default"), _resnet("float")),
    "The same with unsigned bytes, and a scale for each channel": Job(_resnet("unsigned"), _resnet("float")),
}


def _measure(name: str, runtime: str, threads: str, share: str, in_floats: str = "") -> None:
    module = sys.modules["onnxruntime"] = importlib.import_module(runtime)
    module.set_default_logger_severity(3)
    job = (CLIENTS | FILES)[name]
    run = (job.in_floats if in_floats else job.prepare)(Setting(module, int(threads), float(share)))
    begin = time.perf_counter()
    answers = run()
    print(json.dumps([time.perf_counter() - begin, answers]))


def _in_fresh_process(*arguments: Any) -> list[Any]:
    output = subprocess.check_output([sys.executable, "-W", "ignore", __file__, *map(str, arguments)])
    return json.loads(output.splitlines()[-1])


def _check_same(ours: Any, theirs: Any, name: str) -> None:
    if isinstance(theirs, list):
        for own, other in zip(ours, theirs, strict=True):
            _check_same(own, other, name)
    else:
        assert abs(ours - theirs) < 1e-3 if isinstance(theirs, float) else ours == theirs, (name, ours, theirs)


def _row(name: str, threads: int, rounds: int, share: float) -> list[str]:
    from report import duration

    runs = [[_in_fresh_process(name, runtime, threads, share) for runtime in RUNTIMES] for _ in range(rounds)]
    ours, theirs = (statistics.median(seconds for seconds, _ in each) for each in zip(*runs))
    answers, errors = [answer for _, answer in runs[0]], ""
    if (CLIENTS | FILES)[name].in_floats:
        exact = np.array(_in_fresh_process(name, RUNTIMES[1], threads, share, "floats")[1])
        own, other = (np.linalg.norm(answer - exact) / np.linalg.norm(exact) for answer in answers)
        assert own < 1.05 * other, (name, own, other)  # by which a few samples scatter
        errors = f"{own:.1%}, {other:.1%}"
    else:
        _check_same(*answers, name)
    return [name, duration(ours), duration(theirs), f"**{theirs / ours:.2f}**", errors]


FIRST_ANSWERS = {  # of one text's tokens
    "fastops": "import fastops as fo; fo.freeze(fo.load_model(sys.argv[1]))(**feed)",
    "onnxruntime": "import onnxruntime as rt; options = rt.SessionOptions(); options.intra_op_num_threads = "
    "int(sys.argv[2]); rt.InferenceSession(sys.argv[1], options).run(None, feed)",
}
FEED = (
    "import sys, numpy as np; x = np.ones((1, 16), int); "
    "feed = dict(input_ids=999 * x, attention_mask=x, token_type_ids=0 * x)"
)
EXPORT = (
    "import fastops as fo; predict = fo.freeze(fo.load_model(sys.argv[1]), precision='int8'); "
    "fo.export(sys.argv[2], predict, *feed.values())"
)


def _first_answer_row(threads: int, rounds: int) -> list[str]:
    from report import duration

    def seconds(code: str, *arguments: Any) -> float:
        begin = time.perf_counter()
        texts.run_python(f"{FEED}; {code}; import os; os._exit(0)", *arguments)
        return time.perf_counter() - begin

    paths = texts.CACHE / "minilm-int8.safetensors", Path(texts.onnx_folder(), "onnx/model_quantized.onnx")
    seconds(EXPORT, Path(texts.onnx_folder(), "onnx/model.onnx"), paths[0])
    runs = [
        [seconds(code, path, threads) for code, path in zip(FIRST_ANSWERS.values(), paths)] for _ in range(3 * rounds)
    ]
    ours, theirs = map(statistics.median, zip(*runs))
    name = "Process start to MiniLM's first answer, from int8 files of {:.0f} and {:.0f} MB"
    sizes = (path.stat().st_size / 1e6 for path in paths)
    return [name.format(*sizes), duration(ours), duration(theirs), f"**{theirs / ours:.2f}**", ""]


def tables(threads: int, rounds: int, match: str = "", share: float = 1) -> str:
    from report import markdown

    texts.CACHE.mkdir(parents=True, exist_ok=True)
    for made, maker in (
        ("speech.wav", "_write_speech(clients.texts.CACHE / 'speech.wav')"),
        ("photos.npy", "_write_resnets()"),
    ):
        if not (texts.CACHE / made).exists():
            texts.run_python(f"import clients; clients.{maker}")
    rows = [_row(name, threads, rounds, share) for name in CLIENTS | FILES if re.search(match, name)]
    rows += [_first_answer_row(threads, rounds)] if re.search(match, "Process start") else []
    note = "The last column has each one's error against the file in floats."
    return markdown("In ONNX Runtime's place", ["Job", "fastops", "ONNX Runtime", "Ratio", "Errors"], rows, note)


if __name__ == "__main__":
    if sys.argv[1:]:
        _measure(*sys.argv[1:])
    else:
        print(tables(threads=2, rounds=1, share=0.1))
