"""The blocks that layers are made of, one in each file. `registry.py` lists them."""
