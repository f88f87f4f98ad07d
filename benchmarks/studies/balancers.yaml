weights: nano.pt
data: {aquarium: aquarium, potholes: potholes, streets: streets}
masks: true
img_size: 224
epochs: 6
val_every: 6
branch_at: p5  # One neck, so that the tasks share as much as they can.
arms:
  fixed:
  uncertainty: {balancer: uncertainty}
  pcgrad: {balancer: pcgrad}
