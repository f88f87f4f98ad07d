"""Defaults that the commands' flags share with the code behind them. It imports nothing, so `--help` stays quick."""

# Validation, detection and exports all suppress at this IoU, so a fitted threshold gives the detections it was fit to.
NMS_IOU = 0.5
FUSING_STEPS = 800
