"""Starting from a trained model, and runs that began under an earlier preset."""

import torch

from tests.support.ranks import train
from tests.support.samples import saved_weights, tiny_run
from txl_dist import load
from txl_dist.checkpoint.store import open_model
from txl_dist.config import CompressConfig
from txl_dist.config.load import presets
from txl_dist.config.resume import request_run
from txl_dist.model.compression import Compressor


def test_compressive_memory_is_added_as_mean_pooling_and_dropout_is_kept(straight, words, tmp_path):
    compress = {"cmem_len": 4, "rate": 2, "function": "dilated", "loss": "autoencoder"}
    arguments = [f"run.init_from={straight}", f"data.path={words}", f"run.dir={tmp_path}"]
    arguments += ["optim.lr=0", "train.steps=2", "model.dropatt=0.3", "eval.every=0"]
    arguments += [f"compress.{key}={value}" for key, value in compress.items()]
    said = train(2, [*arguments, "train.stop_at=1"]).ok().err
    train(1, arguments).ok()
    old, new = saved_weights(straight), saved_weights(tmp_path)
    assert f"Loaded all {len(old)} tensors" in said and "New: 20 under compressors" in said
    torch.testing.assert_close({name: new[name] for name in old}, old, rtol=0, atol=0)
    config = open_model(tmp_path).config
    assert (config.model.dropout, config.model.dropatt) == (0.1, 0.3)

    rows, real = torch.randn(2, 6, 18), torch.ones(2, 6, dtype=torch.bool)
    mean = Compressor(CompressConfig(rate=2, function="mean"), 18).compress(rows, real, None)
    torch.testing.assert_close(load(tmp_path).model.compressors[1].compress(rows, real, None), mean)


def test_a_run_keeps_the_values_that_its_preset_had_when_it_began(words, tmp_path):
    former = ["model.untie_r=false", "model.init_std=0.02", "optim.min_lr_ratio=0"]
    shrunk = [key for key in tiny_run(words, tmp_path) if "model.init_std" not in key]
    train(1, ["wt103_large", *shrunk, *former, "train.stop_at=2"]).ok()
    for preset in ("wt103_large", presets()["wt103_large"]):
        assert request_run(preset, shrunk).config.optim.min_lr_ratio == 0
    assert "Resuming from step 2" in train(1, ["wt103_large", *shrunk]).ok().err
