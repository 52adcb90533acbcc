from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from lit_tasks import UserError
from lit_tasks.media import audio, seek_tables
from lit_tasks.media.files import mirrored
from lit_tasks.media.wav import check_wav_targets, write_wav
from tests.helpers import AUDIO, AUDIO_SECONDS, BAD_AUDIO, write

LEVELS = {
    "plain_16k.wav": 0.0458,
    "stereo_44k.wav": 0.052,
    "right_channel_only.wav": 0.040,
    "phone_8k.wav": 0.071,
    "phone_8k_mulaw.wav": 0.071,
    "studio_48k_24bit.wav": 0.072,
    "silent.wav": 0,
}


@pytest.mark.parametrize("rate", [16000, 24000])
@pytest.mark.parametrize("name", AUDIO_SECONDS)
def test_awkward_files_load(name, rate):
    samples, (seconds, slack) = audio.read_audio(AUDIO / name, rate), AUDIO_SECONDS[name]
    assert samples.dtype == np.float32 and samples.ndim == 1 and np.isfinite(samples).all()
    assert abs(len(samples) - seconds * rate) <= max(slack * rate, 1)
    if name in LEVELS:
        assert np.sqrt(np.mean(samples**2)) == pytest.approx(LEVELS[name], abs=1e-3)


def test_content_decides_and_nothing_is_clipped():
    read = lambda name: audio.read_audio(AUDIO / name, 24000)  # noqa: E731
    assert np.array_equal(read("lossless.flac"), read("plain_16k.wav"))
    assert np.array_equal(read("mp3_named_as.wav"), read("lossy.mp3"))
    assert np.abs(read("float_over_full_scale.wav")).max() == pytest.approx(1.87, abs=0.01)
    assert [audio.inspect_audio(AUDIO / name).cut_short for name in ("truncated.wav", "plain_16k.wav")] == [True, False]


@pytest.mark.parametrize("name", BAD_AUDIO)
def test_bad_files_are_named(name):
    with pytest.raises(UserError, match=f"{name} {BAD_AUDIO[name]}"):
        audio.inspect_audio(AUDIO / name)


@pytest.mark.parametrize(("value", "reason"), [(np.nan, "not finite"), (20000, "full scale is 1")])
def test_impossible_samples_are_refused(value, reason):
    soundfile.write("odd.wav", np.float32([0, value, 0]), 16000, "FLOAT")
    with pytest.raises(UserError, match=reason):
        audio.read_audio(Path("odd.wav"), 16000)


def test_a_playlist_is_not_followed():
    Path("real.wav").write_bytes((AUDIO / "plain_16k.wav").read_bytes())
    with pytest.raises(UserError, match="not audio"):
        audio.read_audio(write("list.mp3", "ffconcat version 1.0\nfile real.wav\n"), 16000)


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [
        ("a.wav", "pcm_s16le", 44100),
        ("a.flac", "flac", 24000),
        ("a.mp3", "mp3", 44100),
        ("a.m4a", "aac", 48000),
        ("a.opus", "libopus", 48000),
    ],
)
def test_a_segment_is_that_part_of_the_whole(name, codec, rate):
    time = np.arange(8 * rate) / rate
    with av.open(name, "w") as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.float32([0.3 * np.sin(600 * time + 90 * time**2)]), "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    whole = audio.read_audio(Path(name), 24000)
    for second in (0, 1, 6):
        part = audio.read_segment(Path(name), 24000, second * rate, rate)
        assert len(part) == 24000 and np.abs(part - whole[second * 24000 :][:24000]).max() < 0.03


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 3000), min_size=1, max_size=4), st.sampled_from([8000, 22050, 44100, 96000]))
def test_resampling_in_blocks_has_the_length_of_the_whole(sizes, rate):
    blocks = audio.resampled((np.ones(size, np.float32) for size in sizes), rate, 24000)
    assert abs(sum(map(len, blocks)) - max(sum(sizes) * 24000 / rate, 1)) <= 0.5


def test_written_files_are_limited_and_replace_only_their_own_kind():
    write_wav(Path("out.wav"), [np.float32([0.5, 1.9]), np.float32([-3])], 8000)
    samples, rate = soundfile.read("out.wav", dtype="int16")
    assert (samples.tolist(), rate) == ([16384, 32767, -32768], 8000)
    check_wav_targets(Path(), [Path("out.wav"), Path("new.wav")], [])
    with pytest.raises(UserError, match="did not write it"):
        check_wav_targets(AUDIO, [AUDIO / "plain_16k.wav"], [])


def test_mirrored_names_never_collide():
    names = ["a.mp3", "A.ogg", "a.mp3.flac", "b.flac", "c.d/b.flac"]
    targets = mirrored([write(f"in/{name}", "") for name in names], Path("in"), Path("out"), ".wav")
    assert [target.relative_to("out").as_posix() for target in targets] == [
        *("a.mp3.wav", "A.ogg.wav", "a.mp3.flac.wav", "b.wav", "c.d/b.wav")
    ]
    sources = [write("in/e.wav", "")]
    with pytest.raises(UserError, match="is an input"):
        check_wav_targets(Path("in"), mirrored(sources, Path("in"), Path("in"), ".wav"), sources)


LONG = [
    ("a.mp3", "mp3"),
    ("a.aac", "aac"),
    ("a.m4a", "aac"),
    ("a.wma", "wmav2"),
    ("a.webm", "libopus"),
    ("a.wv", "wavpack"),
]


def long_recording(name, codec, seconds=26, rate=48000, title="A"):
    time = np.arange(seconds * rate) / rate
    with av.open(name, "w") as container:
        container.metadata["title"] = title
        stream = container.add_stream(codec, rate, layout="mono", bit_rate=96000)
        frame = av.AudioFrame.from_ndarray(np.float32([0.3 * np.sin(2000 * time + 90 * time**2)]), "flt", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return Path(name)


@pytest.mark.parametrize(("name", "codec"), LONG)
def test_a_segment_of_a_long_recording_starts_on_the_sample(name, codec):
    path = long_recording(name, codec)
    whole = audio.read_audio(path, 48000)
    for start in (100, 100_003, 1_000_003, len(whole) - 24_000):
        # A shift of one sample would make the difference 0.013 or more.
        assert np.abs(audio.read_segment(path, 48000, start, 24_000) - whole[start:][:24_000]).max() < 0.005, start


@pytest.mark.parametrize(("name", "codec"), LONG[:2])
def test_a_late_segment_reads_nothing_of_the_middle(name, codec):
    """With the middle blanked after the check, counting frames from the start would land elsewhere."""
    path = long_recording(name, codec)
    wanted, table = audio.read_audio(path, 48000)[1_100_000:][:4800], audio._inspect(path)[1]
    data = path.read_bytes()
    path.write_bytes(data[:100_000] + bytes(50_000) + data[150_000:])
    seek_tables.save(path, table)
    assert np.abs(audio.read_segment(path, 48000, 1_100_000, 4800) - wanted).max() < 0.005


def test_a_seek_table_that_is_damaged_or_stale_is_made_again():
    path = long_recording("a.mp3", "mp3")
    audio.inspect_audio(path)
    table, place = seek_tables.load(path), seek_tables._place(path)
    place.write_bytes(place.read_bytes()[:-16])
    assert seek_tables.load(path) is None
    audio.read_segment(path, 48000, 1_100_000, 10)
    assert np.array_equal(seek_tables.load(path), table)
    long_recording("a.mp3", "mp3", title="A title that moves every packet" * 200)
    assert np.allclose(
        audio.read_segment(path, 48000, 1_100_000, 99), audio.read_audio(path, 48000)[1_100_000:][:99], atol=0.005
    )


def test_a_tag_in_a_legacy_encoding_is_no_fault():
    path = long_recording("a.wv", "wavpack", 1, title="@@@@")
    path.write_bytes(path.read_bytes().replace(b"@@@@", "录音".encode("gbk")))
    assert audio.inspect_audio(path).frames == 48000


@pytest.mark.parametrize("name", ["lossy.mp3", "voice_memo.m4a"])
def test_frames_are_joined_into_blocks(name):
    with audio.Recording(AUDIO / name) as recording:
        *sizes, _ = map(len, recording.blocks(size=10_000))
    assert sizes and all(10_000 <= size < 12_000 for size in sizes)
