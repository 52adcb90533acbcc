"""Bitstreams of both versions, a manifest, and a published codec's checkpoint still open, and mean the same."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from torch.utils.data import DataLoader

import lit_tasks
from lit_tasks import UserError
from tests.helpers import trainer

FILES = Path(__file__).parent / "files"
FIRST = FILES / "codec/checkpoints/last.ckpt"


@pytest.mark.parametrize("mode", ["decoder", "all"])
def test_a_version_1_bitstream_decodes_after_any_tuning_that_keeps_the_tokens(mode):
    source, stream = FIRST, FILES / "exports/0.ltc"
    assert stream.read_bytes()[4] == 1
    for name in ("once.ckpt", "twice.ckpt"):
        loop = trainer(max_steps=1)
        loop.fit(lit_tasks.Codec(init_from=source, mode=mode, ramp_steps=0), DataLoader(torch.randn(2, 1, 2000) / 4))
        loop.save_checkpoint(source := name)
    tuned = lit_tasks.load(source)
    assert tuned.generator.whole_fingerprint() != lit_tasks.load(FIRST).generator.whole_fingerprint()
    if mode == "all":
        with pytest.raises(UserError, match="another model"):
            tuned.decode_files(stream, "heard.wav")
    else:
        tuned.decode_files(stream, "heard.wav"), tuned.decode_files(stream.with_suffix(".npy"), "expected.wav")
        assert Path("heard.wav").read_bytes() == Path("expected.wav").read_bytes()


@pytest.mark.parametrize("model", ["mimi", "stereo"])
@pytest.mark.parametrize("codes", ["two.ltc", "tokens/two.npy"])
def test_a_published_codecs_checkpoint_decodes_its_codes(model, codes):
    shutil.copytree(FILES / "published" / model, ".", dirs_exist_ok=True)
    lit_tasks.load("last.ckpt").decode_files(codes, "again.wav")
    expected = soundfile.read("heard.wav")[0]
    assert expected.shape == (1000, 2) and expected.std() > 0.001
    np.testing.assert_allclose(soundfile.read("again.wav")[0][:1000], expected, atol=1e-4)
