"""The flags that setup.py chooses, against a stand-in for Apple's clang. .ci/portability links for macOS."""

import json
import platform
import sys

import pytest
from helpers import ROOT, needs, on_posix, run_python

pytestmark = on_posix

# It compiles nothing. It refuses what Apple's clang refuses, and notes the commands that it accepts.
COMPILER = """
import json, os, pathlib, sys
words, home = sys.argv[1:], os.environ["LIBOMP"]
architectures = {name for flag, name in zip(words, words[1:]) if flag == "-arch"}
if any(word == "-fopenmp" and before != "-Xpreprocessor" for before, word in zip(["", *words], words)):
    sys.exit("unsupported option '-fopenmp'")
if set(os.environ.get("UNKNOWN", "").split()) & set(words):
    sys.exit("unknown argument")
if "-E" in words:
    if len(architectures) > 1:
        sys.exit("cannot use 'cpp-output' output with multiple -arch options")
    for macro in "__STDC__", "__APPLE__", "__aarch64__" if architectures == {"arm64"} else "__x86_64__":
        print("#define", macro, 1)
    sys.exit()
if "-fopenmp" in words and home != "found" and f"-I{home}/include" not in words:
    sys.exit("'omp.h' file not found")
if "-lomp" in words and home != "found" and f"-L{home}/lib" not in words:
    sys.exit("library 'omp' not found")
pathlib.Path(words[words.index("-o") + 1]).touch()
with open(os.environ["LOG"], "a") as log:
    log.write(json.dumps(words) + "\\n")
"""
BUILD = f"""
    import os, runpy, setuptools
    command, folder = runpy.run_path({str(ROOT / "setup.py")!r})["BuildKernels"], os.getcwd()
    os.chdir({str(ROOT)!r})
    extension = setuptools.Extension("native", ["fastops/kernels/peak.c"])
    build = command(setuptools.Distribution(dict(ext_modules=[extension])))
    build.build_lib = build.build_temp = folder
    build.ensure_finalized()
    build.run()
"""


@pytest.fixture
def build(tmp_path):
    needs("setuptools", in_this_process=False)

    def program(name, text):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    (tmp_path / "libomp/include").mkdir(parents=True)
    (tmp_path / "libomp/include/omp.h").touch()
    program("cc", f"#!{sys.executable} -S\n{COMPILER}")
    program("install_name_tool", f"#!/bin/sh\necho \"$@\" >'{tmp_path}/renamed'")
    program("brew", f"#!/bin/sh\necho '{tmp_path}/libomp'")

    def run(libomp, flags="", **variables):
        env = dict(
            CC=f"{tmp_path}/cc", LDSHARED=f"{tmp_path}/cc -bundle {flags}", CFLAGS=flags, PATH=str(tmp_path),
            LIBOMP=libomp, LOG=str(tmp_path / "log"), FASTOPS_NO_OPENMP=None, ARCHFLAGS=None,
            FASTOPS_LIBOMP=None,
        )  # fmt: skip
        result = run_python(BUILD, env=env | variables, check=False)
        return result, [] if result.returncode else list(map(json.loads, (tmp_path / "log").read_text().splitlines()))

    return run


def command_for(commands, source):
    (command,) = [words for words in commands if any(word.endswith(source) for word in words)]
    return command


@pytest.mark.parametrize("through_brew", [False, True])
def test_openmp_goes_through_the_preprocessor_and_libomp(build, tmp_path, through_brew):
    if not through_brew:  # Homebrew's would come first
        (tmp_path / "libomp/include/omp.h").unlink()
    result, commands = build(f"{tmp_path}/libomp" if through_brew else "found")
    assert result.returncode == 0, result.stderr
    assert "-Xpreprocessor -fopenmp" in " ".join(command_for(commands, "stream.c"))
    link = command_for(commands, "-bundle")
    assert "-lomp" in link and "-fopenmp" not in link
    assert (f"-Wl,-rpath,{tmp_path}/libomp/lib" in link) == through_brew
    if through_brew:
        paths = [word.removeprefix("-Wl,-rpath,") for word in link if word.startswith("-Wl,-rpath,")]
        assert (paths[0], paths[-1]) == ("@loader_path/../../torch/lib", f"{tmp_path}/libomp/lib")
        assert f"{tmp_path}/libomp/lib/libomp.dylib @rpath/libomp.dylib" in (tmp_path / "renamed").read_text()


def test_without_libomp_it_builds_for_one_thread_and_says_so(build):
    result, commands = build("nowhere")
    assert result.returncode == 0 and "one thread" in result.stderr and "brew install libomp" in result.stderr
    assert not {"-fopenmp", "-lomp"} & {word for words in commands for word in words}


def test_openmp_can_be_waived(build):
    result, commands = build("found", FASTOPS_NO_OPENMP="1")
    assert result.returncode == 0 and not {"-fopenmp", "-lomp"} & {word for words in commands for word in words}


def test_a_libomp_that_is_named_must_work(build, tmp_path):
    assert "FASTOPS_LIBOMP" in build("nowhere", FASTOPS_LIBOMP=str(tmp_path))[0].stderr


@pytest.mark.parametrize("named", [["arm64"], ["x86_64"], ["arm64", "x86_64"]])
def test_one_architecture_is_built_with_its_own_kernels(build, named):
    result, commands = build("found", " ".join(f"-arch {name}" for name in named))
    assert result.returncode == 0, result.stderr
    chosen = platform.machine() if platform.machine() in named else named[0]
    assert {name for words in commands for flag, name in zip(words, words[1:]) if flag == "-arch"} == {chosen}
    tables = {word.split("_")[-2] for words in commands for word in words if word.startswith("-DFO_TABLE")}
    assert tables == ({"neon", "generic"} if chosen == "arm64" else {"avx512", "avx2", "avx", "generic"})


def test_an_older_compiler_builds_without_the_forms_that_it_lacks(build):
    result, commands = build("found", "-arch x86_64", UNKNOWN="-mavxvnni -mavx512bf16")
    assert result.returncode == 0, result.stderr
    listed = {word for word in command_for(commands, "cpu.c") if word.startswith("-DFO_HAS_")}
    assert listed == {f"-DFO_HAS_AVX{name}" for name in ["512_VNNI", "512_INT8", "512_INT16", "2_INT8", "2_INT16"]}
    assert sum(word.endswith("narrow_table.o") for word in command_for(commands, "-bundle")) == 5
