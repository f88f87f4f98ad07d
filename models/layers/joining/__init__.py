"""[route], [shortcut], [scale_channels] and [sam]: layers that read earlier ones."""
