"""What the package asks of its process: files, signals, imports, libraries and settings."""
