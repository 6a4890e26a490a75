"""The README, the manual and the examples run, and the manual covers the public names."""

import os
import re
import runpy
import socket
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import bpext
from bpext import extensions
from bpext.extensions import layer_rules

ROOT = Path(__file__).parent.parent
MANUAL = ROOT / "docs_src"
EXAMPLES = MANUAL / "examples"
PAGES = [ROOT / "README.md", *sorted(MANUAL.glob("*.md"))]
OPTIONAL = ("bpext.integrations.opacus", "matplotlib", "sklearn", "transformers")
PICTURES = {
    "error_bars": ["error_bars.png"],
    "flipped_labels": ["flipped_labels.png"],
    "hessian_spectrum": ["hessian_spectrum.png"],
    "kfac_optimizer": ["kfac_optimizer.png"],
    "noise_scale": ["noise_scale.png", "signal_to_noise.png"],
}
#: The examples that download a model: its name, and something that they print.
PRETRAINED = {
    "distilbert_norms": ("distilbert/distilbert-base-uncased", "check passed"),
    "influential_sentences": ("sentence-transformers/all-MiniLM-L6-v2", "predicted"),
}
IN_TRAINERS = "trainer_lora", "private_sft"
BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)


@pytest.fixture(autouse=True)
def contained(tmp_path, monkeypatch):
    """Keep files, warning filters and registered rules from outliving a test."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path / "matplotlib"))
    tables = [(one, dict(one)) for one in (layer_rules.DERIVATIVE_RULES, layer_rules.GRAD_SAMPLERS)]
    with warnings.catch_warnings():
        yield
    for table, before in tables:
        table.clear()
        table.update(before)


def require_imports(source):
    for package in OPTIONAL:
        if f"from {package}" in source:
            pytest.importorskip(package)


def run_example(path, monkeypatch, *arguments):
    require_imports(path.read_text("utf-8"))
    monkeypatch.setattr(sys, "argv", [str(path), *arguments])
    runpy.run_path(str(path), run_name="__main__")


def run_python(*arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"} | variables
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_code_of_a_page_runs(page, capsys):
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        require_imports(block[1])
        # The blank lines make a traceback point at the page's own line.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, str(page), "exec"), namespace)
    printed = capsys.readouterr().out
    for shown in re.findall(r"^```text\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        assert shown in printed


@pytest.mark.parametrize(
    "name",
    sorted({p.stem for p in EXAMPLES.glob("*.py")} - {"ddp_torchrun", *IN_TRAINERS, *PRETRAINED}),
)
def test_example_runs(name, tmp_path, monkeypatch):
    pyplot = pytest.importorskip("matplotlib.pyplot") if name in PICTURES else None
    run_example(EXAMPLES / f"{name}.py", monkeypatch, str(tmp_path))
    if pyplot:
        pyplot.close("all")
    assert sorted(path.name for path in tmp_path.glob("*.png")) == PICTURES.get(name, [])


def test_distributed_example_runs_under_torchrun(tmp_path):
    pytest.importorskip("sklearn")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    printed = run_python(
        *("-m", "torch.distributed.run", "--nproc-per-node", 2, "--log-dir", tmp_path),
        *("--master-addr", "127.0.0.1", "--master-port", port, EXAMPLES / "ddp_torchrun.py"),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
    )
    assert "all 1797 samples" in printed


@pytest.mark.slow
@pytest.mark.parametrize("example", PRETRAINED)
def test_pretrained_example_runs(example, tmp_path, monkeypatch):
    """It reads the model from the user's cache if it is there, and else downloads it."""
    pytest.importorskip("transformers")
    hub = pytest.importorskip("huggingface_hub")
    (name, printed), script = PRETRAINED[example], EXAMPLES / f"{example}.py"
    files = "config.json", "model.safetensors", "tokenizer.json"
    if all(isinstance(hub.try_to_load_from_cache(name, file), str) for file in files):
        monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
        run_example(script, monkeypatch)
        return
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=10)
    except Exception as error:  # Its class depends on the hub's HTTP client.
        pytest.skip(f"{name} cannot be downloaded: {type(error).__name__}")
    assert printed in run_python(script, HF_HOME=str(tmp_path / "hub"))


@pytest.mark.parametrize("name", IN_TRAINERS)
def test_trainer_example_runs(name, tmp_path, monkeypatch, capsys):
    """For one step, and only if the model is in the user's cache."""
    for package in ("accelerate", "peft", "trl"):
        pytest.importorskip(package)
    hub, pyplot = map(pytest.importorskip, ["huggingface_hub", "matplotlib.pyplot"])
    files = "config.json", "model.safetensors", "tokenizer.json"
    if not all(
        isinstance(hub.try_to_load_from_cache("distilbert/distilgpt2", x), str) for x in files
    ):
        pytest.skip("distilbert/distilgpt2 has not been downloaded")
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    if name == "private_sft":
        run_example(EXAMPLES / "private_sft.py", monkeypatch, "1")
        assert "at epsilon" in capsys.readouterr().out
    else:
        run_example(EXAMPLES / "trainer_lora.py", monkeypatch, str(tmp_path), "1")
        pyplot.close("all")
        assert (tmp_path / "trainer_lora.png").exists()


def exported(module, base):
    values = {name: getattr(module, name) for name in module.__all__}
    return {name: x for name, x in values.items() if isinstance(x, type) and issubclass(x, base)}


def test_table_has_every_extension_with_its_attribute():
    table = (MANUAL / "extensions.md").read_text("utf-8")
    rows = dict(re.findall(r"^\| \[?`(\w+)`\S* \| `(\w+)` \|", table, re.MULTILINE))
    kinds = exported(extensions, extensions.BackpropExtension)
    for base in [
        "BackpropExtension",
        "GradientStatistic",
        "CurvatureStatistic",
        "OperationExtension",
    ]:
        del kinds[base]
    arguments = {"ClippedGrad": [1.0], "HBP": ["ggn", "exact", "sqrt", "E[J^T E(H) J]"]}
    arguments |= {"GradDot": [{torch.nn.Parameter(torch.ones(1)): torch.ones(1, 1)}]}
    arguments |= {"ProjectedGrad": [2]}
    assert rows == {name: kind(*arguments.get(name, [])).savefield for name, kind in kinds.items()}


def test_every_warning_and_error_is_explained():
    page = (MANUAL / "errors.md").read_text("utf-8")
    assert [name for name in exported(bpext, Exception) if f"`{name}`" not in page] == []


def test_reference_has_every_public_name():
    page = (MANUAL / "api.rst").read_text("utf-8")
    listed = set(re.findall(r"auto(?:class|function):: (\w+)(?:\(\))?$", page, re.MULTILINE))
    public = {*bpext.__all__, *extensions.__all__} - {"extensions", *exported(bpext, Exception)}
    assert public - listed == set()


def test_gallery_has_every_example():
    page = (MANUAL / "gallery.md").read_text("utf-8")
    assert [path.name for path in EXAMPLES.glob("*.py") if path.name not in page] == []
