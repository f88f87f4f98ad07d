"""Teachers: frozen models whose outputs a task learns, and fusing, which is training from them alone."""
