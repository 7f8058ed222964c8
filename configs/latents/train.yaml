# Step 2, with `fit`: train on what encode.yaml stored. The samples go to samples/latent.png.
seed_everything: 0
trainer:
  devices: 1
  max_epochs: 100
  log_every_n_steps: 10
  logger: {class_path: CSVLogger, init_args: {save_dir: .}}
model:
  class_path: examples.latents.LatentTextToImage
  init_args:
    prompts: [a handwritten two, a handwritten three, a handwritten five, a handwritten seven]
data:
  class_path: wdsmodule.GenericDataModule
  prior_init_args: discard
  init_args:
    train_dir: data/latents
    image_key: latents
    target_type: value
    target_key: text
    target_dropout: 0.1
    batch_size: 64
    num_workers: 1
