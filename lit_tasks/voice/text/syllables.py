"""Turn a syllable of pinyin or jyutping, with its tone's digit, into symbols."""

import re

# A syllable that starts with a vowel gives that up as its initial. One with nothing left repeats its last letter.
_JYUTPING = re.compile(r"(aa|a[iuptk]?|ong|o[nuik]?|uk|ung|[gk]w|ng|[a-z])([a-z]*)([1-6])")


def from_jyutping(syllables: str) -> list[str]:
    found = _JYUTPING.findall(syllables)
    return [f"Y{part}" for first, rest, tone in found for part in (first, (rest or first[-1]) + tone)]


def from_pinyin(syllable: str) -> list[str]:
    sound, tone = syllable[:-1], syllable[-1]
    if sound[0] in "aeo":
        return [sound[0].upper() * 2, syllable]
    initial = sound[:2] if sound[:2] in ("zh", "ch", "sh") else sound[0]
    final = sound.removeprefix(initial)
    if final == "i":
        final = "ir" if initial in ("zh", "ch", "sh", "r") else "i0" if initial in "zcs" else "i"
    elif initial in "jqxy" and final.startswith("u"):
        final = "v" + final[1:]
    elif initial == "y":
        final = {"e": "E", "an": "En"}.get(final, final)
    return [initial, final + tone]
