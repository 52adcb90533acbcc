"""GPT-SoVITS v3 and v4: the second stage, fine-tuned with LoRA."""
