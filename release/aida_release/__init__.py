"""What a release is: its manifest, files and threshold, and how Triton runs it."""
