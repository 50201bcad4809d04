"""Losses that the last release gave. A change to the model or the trainer must not move them."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.ranks import train
from tests.support.samples import logged

HERE = Path(__file__).parent
GOLDEN = json.loads((HERE / "golden.json").read_text())


@pytest.mark.parametrize("preset", GOLDEN)
def test_a_shrunk_preset_gives_its_recorded_curve(preset, tmp_path):
    places = [f"data.path={HERE / 'v2/corpus-word'}", f"run.dir={tmp_path}"]
    train(2, [preset, *GOLDEN[preset]["overrides"], *places]).ok()
    for tag in ("train/loss", "valid/loss", "optim/grad_norm"):
        assert list(logged(tmp_path, tag).values()) == pytest.approx(GOLDEN[preset][tag], abs=1e-4)


def test_a_checkpoint_of_a_mixture_continues_its_recorded_curve(tmp_path):
    folder = HERE / "mixture"
    checkpoint = shutil.copytree(folder / "checkpoint", tmp_path / "checkpoints/step-00000006")
    mix = f"data.mix={HERE / 'v2/corpus-word'}:3,{folder / 'other'}:1"
    train(2, [str(checkpoint / "config.yaml"), mix, f"run.dir={tmp_path}"]).ok()
    for tag, curve in json.loads((folder / "expected.json").read_text()).items():
        assert list(logged(tmp_path, tag).values()) == pytest.approx(curve, abs=1e-4)
