"""What differs between GPT-SoVITS v3 and v4, and the sizes that the network comes in."""

from dataclasses import dataclass

STORED_RATE = 32_000
# Samples in one frame of the spectrogram and of the speech features, which both run at 50 Hz.
STORED_HOP = 640
MEL_BANDS = 100
SPECTRUM_BINS = 704
SYMBOL_COUNT = 732


@dataclass(frozen=True)
class Version:
    """
    Attributes:
        stretch: Mel frames for each 50 Hz frame.
        padding_block: So many 50 Hz frames make so many mel frames, the unit that batches are padded to.
        frames_per_code: The original's own estimate, with which it masks features at another speed.
        mark: The bytes that replace "PK" at the start of a LoRA file.
        base_md5: Of the first 8192 bytes of the published base.
    """

    name: str
    mel_rate: int
    fft: int
    hop: int
    stretch: float
    padding_block: tuple[int, int]
    frames_per_code: float
    output_rate: int
    mark: bytes
    prompt_cap: int
    window: int
    steps: int
    base_file: str
    base_md5: str
    vocoder_file: str


VERSIONS = {
    "v3": Version(
        name="v3",
        mel_rate=24_000,
        fft=1024,
        hop=256,
        stretch=1.875,
        padding_block=(8, 15),
        frames_per_code=3.875,
        output_rate=24_000,
        mark=b"03",
        prompt_cap=468,
        window=934,
        steps=32,
        base_file="s2Gv3.pth",
        base_md5="43797be674a37c1c83ee81081941ed0f",
        vocoder_file="models--nvidia--bigvgan_v2_24khz_100band_256x/bigvgan_generator.pt",
    ),
    "v4": Version(
        name="v4",
        mel_rate=32_000,
        fft=1280,
        hop=320,
        stretch=2,
        padding_block=(2, 4),
        frames_per_code=4,
        output_rate=48_000,
        mark=b"04",
        prompt_cap=500,
        window=1000,
        steps=8,
        base_file="gsv-v4-pretrained/s2Gv4.pth",
        base_md5="4f26b9476d0c5033e04162c486074374",
        vocoder_file="gsv-v4-pretrained/vocoder.pth",
    ),
}


@dataclass(frozen=True)
class Size:
    """Widths and depths. The defaults are the published network's."""

    unit_width: int = 768
    codes: int = 1024
    style_width: int = 128
    content_width: int = 192
    content_layers: int = 3
    feature_width: int = 512
    wavenet_layers: int = 8
    feature_blocks: int = 4
    width: int = 1024
    heads: int = 16
    blocks: int = 22


SIZES = {
    "full": Size(),
    "small": Size(768, 256, 32, 64, 1, 96, 3, 1, 192, 3, 3),
    "tiny": Size(32, 32, 8, 16, 1, 16, 2, 1, 128, 2, 1),
}
