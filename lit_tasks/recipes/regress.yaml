# Predict numbers from photos: a linear probe on DINOv2, then refinement of its top layers where that helps
# GPU memory: about 3 GB
model:
  class_path: lit_tasks.ImageRegressor
  init_args:
    backbone: facebook/dinov2-small
    mode: auto
data:
  class_path: datamodules.ImageTableDataModule
checkpoints:
  keep_every_n_epochs: 10
