"""Teachers: frozen models whose outputs a task learns."""
