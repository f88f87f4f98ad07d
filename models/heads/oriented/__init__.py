"""[oriented]: an anchor-free head whose boxes have an angle."""
