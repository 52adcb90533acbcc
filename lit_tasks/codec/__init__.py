"""A SoundStream or EnCodec audio codec: its networks, training, bitstream and file formats."""
