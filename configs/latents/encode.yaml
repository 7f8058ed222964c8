# Step 1, with `predict`: encode the digits that `make data` writes, and their captions, on two CPU processes.
return_predictions: false
trainer:
  accelerator: cpu
  devices: 2
  strategy: ddp
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
  callbacks:
    - class_path: wdsmodule.SampleWriter
      init_args: {out: data/latents}
model:
  class_path: examples.latents.Encoder
data:
  class_path: wdsmodule.GenericDataModule
  prior_init_args: discard
  init_args:
    predict_dir: data/digits/captions.csv
    target_type: t2i
    image_size: 8
    batch_size: 128
    num_workers: 1
