# The most accurate classifier, at three times the cost: one probe on DINOv2, SigLIP and a colour histogram
# GPU memory: about 4 GB
model:
  class_path: lit_tasks.ImageClassifier
  init_args:
    backbone: facebook/dinov2-small
    extra_features: [histogram, google/siglip-base-patch16-224]
    mode: auto
data:
  class_path: datamodules.ImageFolderDataModule
