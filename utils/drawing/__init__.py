"""Drawing detections and text on images."""
