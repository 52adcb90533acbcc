"""Cantonese to initials and toned finals, by ToJyutping."""

import re

import ToJyutping

from lit_tasks.voice.text.chinese import normalize
from lit_tasks.voice.text.reading import Reading, unread
from lit_tasks.voice.text.symbols import PUNCTUATION

# A syllable that starts with a vowel gives that up as its initial. One with nothing left repeats its last letter.
_SYLLABLE = re.compile(r"(aa|a[iuptk]?|ong|o[nuik]?|uk|ung|[gk]w|ng|[a-z])([a-z]*)([1-6])")


def read(text: str) -> Reading:
    normalized, lost = normalize(text)
    phonemes: list[str] = []
    counts: list[int] = []
    for character, jyutping in ToJyutping.get_jyutping_list(normalized):
        sounds = [character if character in PUNCTUATION else "UNK"]
        if syllables := _SYLLABLE.findall(jyutping or ""):
            sounds = [f"Y{part}" for first, rest, tone in syllables for part in (first, (rest or first[-1]) + tone)]
        phonemes += sounds
        counts.append(len(sounds))
    return Reading(phonemes, normalized, counts, unread(lost, "Cantonese"))
