"""Long recordings made of short ones, and a Whisper too small to need the hub."""

import string

import numpy as np
import torch


def joined(clips, rate, pauses=(0.3, 1.0), noise_db=-25):
    """Return the samples, and where each clip starts and stops in them."""
    random, parts, places = np.random.default_rng(0), [], []
    for clip in clips:
        parts += [np.zeros(int(random.uniform(*pauses) * rate)), clip]
        stop = sum(map(len, parts))
        places.append((stop - len(clip), stop))
    samples, level = np.concatenate([*parts, np.zeros(rate // 2)]), np.concatenate(clips).std()
    return (samples + random.normal(0, level * 10 ** (noise_db / 20), len(samples))).astype(np.float32), places


def write_whisper(folder):
    """Untrained, so it writes letters at random."""
    import transformers as hf

    special = ["<|endoftext|>", "<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    ids = {token: number for number, token in enumerate([*string.ascii_lowercase, *special])}
    end, start, english, transcribe, plain = map(ids.get, special)
    marks = {"pad_token_id": end, "bos_token_id": end, "eos_token_id": end, "decoder_start_token_id": start}
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    sizes = {f"{part}_{name}": value for part in ("encoder", "decoder") for name, value in sizes.items()}
    config = hf.WhisperConfig(
        vocab_size=len(ids), d_model=8, max_target_positions=14, begin_suppress_tokens=None, **sizes, **marks
    )
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = hf.WhisperForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig(
        is_multilingual=True,
        lang_to_id={"<|en|>": english},
        task_to_id={"transcribe": transcribe},
        no_timestamps_token_id=plain,
        suppress_tokens=[start, english, transcribe, plain],
        begin_suppress_tokens=[end],
        **marks,
    )
    model.save_pretrained(folder)
    tokenizer = hf.WhisperTokenizer(vocab=ids, merges=[], extra_special_tokens=special[1:])
    hf.WhisperProcessor(hf.WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)
    return folder
