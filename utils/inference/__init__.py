"""From images and video to detections. Only the torch back end imports torch."""
