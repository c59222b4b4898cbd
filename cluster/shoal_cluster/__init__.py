"""What owns and runs models. Programs import `shoal`; nothing here is public."""
