"""The ESM-2 training script. An export copies these files, so they import none of our other code."""
