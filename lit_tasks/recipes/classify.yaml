# Classify photos: a linear probe on DINOv2, then refinement of its top layers where that helps
# GPU memory: about 3 GB
model:
  class_path: lit_tasks.ImageClassifier
  init_args:
    backbone: facebook/dinov2-small
    mode: auto
data:
  class_path: datamodules.ImageFolderDataModule
