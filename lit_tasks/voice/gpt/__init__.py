"""The first stage of GPT-SoVITS, which turns phonemes into the tokens that the second stage makes audible."""
