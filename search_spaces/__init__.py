"""The shipped search spaces. Installed as `autotune.search_spaces`."""
