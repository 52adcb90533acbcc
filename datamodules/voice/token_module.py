"""`VoiceTokenDataModule`: the first stage's split, its batches, and the hand-over to the task."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from datamodules.base import DataModule
from datamodules.sampling import Draw
from datamodules.voice.demo import demo_experiment
from datamodules.voice.layout import Layout
from datamodules.voice.splits import SMALL_SET, held_out, repeats
from datamodules.voice.token_clips import TOKEN_TABLE, TokenClip, read_token_clips
from lit_tasks.errors import UserError, check_range
from lit_tasks.files import PathLike, csv_text, write_text
from lit_tasks.voice.base import BUILT_IN, DEMO_SINGER
from lit_tasks.voice.encoder import DEFAULT_ENCODER, is_same_encoder
from lit_tasks.voice.gpt import batches
from lit_tasks.voice.gpt.bert import find_bert
from lit_tasks.voice.gpt.module import MAKES_NO_SOUND, Corpus
from lit_tasks.voice.gpt.tokens import Tokenizer, load_tokenizer
from lit_tasks.voice.pretrained import find_pretrained
from lit_tasks.voice.versions import VERSIONS

_BUCKET_TOKENS = 2 * batches.TOKENS_A_SECOND


class VoiceTokenDataModule(DataModule):
    """An experiment folder's phonemes and tokens, for `VoiceGPT`.

    Attributes:
        items: Each split's clips, after `setup`.
    """

    source_options = ("root", "test_root", "codebook")
    epoch_options = ("repeat_small",)
    collate = staticmethod(batches.collate)
    demo_maker = ("voice-gpt", demo_experiment)

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        test_root: str | Path | None = None,
        codebook: str | Path | None = None,
        bert: str | Path | None = None,
        val_fraction: float = 0.1,
        split_seed: int = 0,
        repeat_small: bool = True,
        skip_bad: bool = False,
        demo: bool = False,
        batch_size: int = 8,
        num_workers: int | None = None,
        seed: int | None = None,
    ) -> None:
        """
        Args:
            root: The experiment folder.
            test_root: Another, whose every clip `lightning test` scores.
            codebook: The second stage whose codebook makes the tokens: a voice's checkpoint, or its base. By default
                a WebUI folder's own tokens are taken, or else s2Gv4.pth or s2Gv3.pth is found beside --model.base.
            bert: For Mandarin, BERT's folder or hub name; by default chinese-roberta-wwm-ext-large, found likewise.
            val_fraction: The share of clips held out, from 1 to 64 of them. With 0, there is no validation.
            split_seed: Seeds that split. It is apart from `seed`, so that runs share a validation set.
            repeat_small: Repeat a set of under 100 clips within each epoch, as GPT-SoVITS does.
            skip_bad: Leave out damaged clips and lines.
            demo: Use generated sample data if no data is given.
            batch_size: Clips in a batch on each device.
            num_workers: Loader processes for each device; by default some on CUDA, and none elsewhere.
            seed: Seeds the order and the dropout; by default the seed of `seed_everything`, or a random one.
        """
        super().__init__(batch_size, num_workers, seed)
        check_range("data.val_fraction", val_fraction, 0, 1, "[)")
        if codebook in BUILT_IN:
            self.hparams["codebook"] = codebook
        self.items: dict[str, list[TokenClip]] = {}
        self.split_was_made = val_fraction > 0
        self._root = Path()
        self._codebook: str | None = None

    @classmethod
    def outdated_by(cls, given: set[str], stored: dict[str, Any]) -> set[str]:
        return {"skip_bad"} if given & {"root", "test_root"} else set()

    def scan(self, stage: str) -> None:
        if stage == "predict":
            raise UserError(MAKES_NO_SOUND)
        options, option = self.hparams, "test_root" if stage == "test" else "root"
        if options[option] is None and not (options["demo"] and option == "root"):
            raise UserError(f"Give an experiment folder as --data.{option}. `lightning prepare` makes one.")
        self._root = Path(options[option] or demo_experiment())
        layout, neighbours = Layout(self._root), [*self.input_spec.get("neighbours", ()), options["codebook"]]
        if not layout.table.is_file():
            raise UserError(
                f"{self._root} is not an experiment folder: it lacks {layout.table.name}. "
                "Make one with: lightning prepare CLIPS --output EXPERIMENT"
            )
        tokenizer = self._tokenizer(layout, neighbours)
        self._codebook = tokenizer.digest if tokenizer else None
        # `prepare` does not keep the original's files in step with the text.
        stored = options["bert"] is None and layout.encoder() is None
        clips = read_token_clips(self._root, tokenizer, find_bert(options["bert"], *neighbours), stored, self.findings)
        self.findings.settle(options["skip_bad"])
        if not clips:
            raise UserError(f"{self._root} has no usable clip.")
        self.items = {"test": clips} if stage == "test" else self._split(clips)
        if stage == "validate" and not self.items["val"]:
            raise UserError("--data.val_fraction is 0, so there is nothing to validate on.")
        if stage == "fit":
            train, held = self.items["train"], len(self.items["val"])
            again = f" An epoch goes through them {self._repeats} times." if self._repeats > 1 else ""
            seconds = sum(len(clip.tokens) for clip in train) / batches.TOKENS_A_SECOND
            self.findings.note(f"{len(train)} training clips ({seconds:.0f} s), and {held} held out.{again}")

    def _tokenizer(self, layout: Layout, neighbours: Sequence[str | None]) -> Tokenizer | None:
        source, encoder = self.hparams["codebook"], layout.encoder()
        if source is None and encoder is None and (layout.root / TOKEN_TABLE).is_file():
            return None
        found = (find_pretrained(VERSIONS[name].base_file, *neighbours) for name in ("v4", "v3"))
        if source is None and (source := next(filter(None, found), None)):
            self.findings.note(f"The tokens are those of {source}.")
        if source is None and not self.hparams["demo"]:
            raise UserError(
                "The tokens are made by the second stage's codebook, and none is beside --model.base. Give a voice's "
                "checkpoint, or its base such as s2Gv4.pth, as --data.codebook."
            )
        tokenizer = load_tokenizer(str(source or DEMO_SINGER))
        given = encoder or {"name": DEFAULT_ENCODER, "digest": None}
        if tokenizer.encoder is not None and not is_same_encoder(tokenizer.encoder, given):
            self.findings.warn(
                f"the codebook is for the features of {tokenizer.encoder['name']}, and gets those of {given['name']}. "
                "The tokens will not mean what they should."
            )
        return tokenizer

    def _split(self, clips: list[TokenClip]) -> dict[str, list[TokenClip]]:
        options = self.hparams
        held = held_out([clip.digest for clip in clips], options["val_fraction"], options["split_seed"], self._root)
        return {
            "train": [clip for clip in clips if clip.digest not in held],
            "val": [clip for clip in clips if clip.digest in held],
        }

    def info(self, stage: str) -> dict[str, Any]:
        every = [clip.tokens for clips in self.items.values() for clip in clips]
        train = [clip.tokens for clip in self.items.get("train", [])] or every
        counts = np.bincount(np.concatenate(train), minlength=max(tokens.max() for tokens in every) + 1)
        return {"corpus": Corpus(self._root.name, self._codebook, counts.tolist(), len(train))}

    def dataset(self, split: str) -> Dataset[Any]:
        return _Examples(self.items[split])

    def val_dataloader(self) -> Any:
        return super().val_dataloader() if self.items["val"] else []

    @property
    def _repeats(self) -> int:
        return repeats(len(self.items["train"])) if self.hparams["repeat_small"] else 1

    def plan_epoch(self, count: int, rank: int, ranks: int, random: np.random.Generator) -> list[list[int]]:
        """Shuffle within buckets of about 2 s, and cut their chain into batches."""
        buckets = np.array([len(clip.tokens) // _BUCKET_TOKENS for clip in self.items["train"]])
        if count < SMALL_SET:  # its buckets would give nearly the same batches in every epoch, which learn worse
            buckets[:] = 0
        order = random.permutation(count * self._repeats) % count
        order = np.resize(order, len(order) + -len(order) % ranks)
        order, size = order[np.argsort(buckets[order], kind="stable")], self.batch_size * ranks
        return [
            order[start : start + size][rank::ranks].tolist()
            for start in random.permutation(range(0, len(order), size))
        ]

    def fingerprint(self) -> str:
        rows = [[(clip.digest, clip.phonemes) for clip in self.items.get(split, [])] for split in ("train", "val")]
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()

    def save_split(self, path: PathLike) -> None:
        rows = ((clip.name, split) for split in ("train", "val") for clip in self.items[split])
        write_text(path, csv_text([("clip", "split"), *rows]))


class _Examples(Dataset[batches.Example]):
    def __init__(self, clips: Sequence[TokenClip]) -> None:
        self._clips = clips

    def __len__(self) -> int:
        return len(self._clips)

    def __getitem__(self, index: Draw | int) -> batches.Example:
        return self._clips[Draw.of(index).item].load()
