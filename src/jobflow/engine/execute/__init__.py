"""Running attempts: calling handlers, and turning how they ended into outcomes."""
