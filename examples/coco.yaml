# Settings for COCO from random weights or a pretrained backbone, for --hyp. coco.sbatch beside this file uses them on 8 cards.
# NOT RUN: these are the field's usual values, and no accuracy has been measured with them.
epochs: 300
batch_size: 128
img_size: 640
val_every: 5

optimizer: adamw
lr: 0.002
final_lr_factor: 0.01
warmup: 0.015 # About five epochs.
weight_decay: 0.05
ema: 0.9999
iou_loss: ciou

mosaic: 1
mixup: 0.1
mosaic_end: 0.95 # The last 15 epochs show plain images.
scale: 1 # From half to twice the size.
translate: 0.1
flip: 0.5
hue: 0.015
saturation: 0.7
brightness: 0.4
